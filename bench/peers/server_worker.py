"""What server.py asks of a worker. vLLM mixes this class into its own."""

from typing import Any

import psutil
import torch


class Extension:
    model_runner: Any

    def redraw_weights(self) -> None:
        """vLLM's dummy weights are so small that the output would not depend on the cache."""
        generator = torch.Generator("cuda").manual_seed(1)
        # This is 0.02 at Llama 8B's width, and makes attention as selective at any other.
        deviation = 1.28 / self.model_runner.model_config.get_hidden_size() ** 0.5
        with torch.inference_mode():
            for weight in self.model_runner.get_model().parameters():
                if weight.dim() == 1:
                    weight.fill_(1)
                else:
                    weight.normal_(std=deviation, generator=generator)

    def wipe_cache(self) -> None:
        """What a request left on the GPU must not pass for a load."""
        torch.cuda.synchronize()
        with torch.inference_mode():
            for layer in self.model_runner.kv_caches:
                layer.zero_()
        torch.cuda.synchronize()

    def memory_mib(self) -> dict[str, int]:
        free, _ = torch.cuda.mem_get_info()
        return {"gpu_free": free >> 20, "resident": psutil.Process().memory_info().rss >> 20}
