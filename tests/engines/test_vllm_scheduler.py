"""vLLM's scheduler and connector serve a prefix from the host. A stand-in writes the model's KV."""

import pytest
import torch
import transformers
import vllm_setup

if vllm_setup.DEVICE == "cuda":
    pytest.skip(
        "NOT RUN: on a GPU, the scheduler needs vLLM's compiled libraries", allow_module_level=True
    )

from vllm import ModelRegistry, SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

BLOCKS, TOKENS, LAYERS = 12, 16, ["model.layers.0.attn", "model.layers.1.attn"]


class StandIn(torch.nn.Module):
    """vLLM takes it for a model that generates text, and never runs it."""

    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions): ...
    def compute_logits(self, hidden_states): ...


class Engine:
    def __init__(self, folder, settings):
        ModelRegistry.register_model("StandIn", StandIn)
        transformers.LlamaConfig(architectures=["StandIn"], num_hidden_layers=2).save_pretrained(
            folder
        )
        settings = vllm_setup.KVFERRY | settings | {"cpu_bytes_to_use": 1 << 22}
        transfer = KVTransferConfig(
            kv_connector="OffloadingConnector",
            kv_role="kv_both",
            kv_connector_extra_config=settings,
        )
        config = EngineArgs(
            str(folder),
            skip_tokenizer_init=True,
            block_size=TOKENS,
            max_model_len=160,
            dtype="bfloat16",
            kv_transfer_config=transfer,
        ).create_engine_config()
        config.cache_config.num_gpu_blocks, config.cache_config.kv_cache_layout = BLOCKS, "LBHNC"
        spec = interface.AttentionSpec(
            block_size=TOKENS, num_kv_heads=2, head_size=16, dtype=torch.bfloat16
        )
        manager = interface.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
        layers = [dict.fromkeys(LAYERS, interface.KVCacheLayerConfig(manager, spec))]
        nbytes, groups = (
            2 * BLOCKS * spec.page_size_bytes,
            planning.get_global_kv_cache_groups(config, layers),
        )
        if hasattr(planning, "plan_kv_cache"):
            _, (cache,) = planning.plan_kv_cache(config, layers, [nbytes], groups)
        else:
            (cache,) = planning.get_kv_cache_configs(config, layers, [nbytes], groups)
        memory = torch.zeros(nbytes, dtype=torch.int8)
        layout, (place,) = interface.KVCacheLayout.LBHNC, cache.kv_cache_tensors
        views = interface.create_kv_cache_views(memory, spec, BLOCKS, layout, place)
        self.layers = dict(zip(LAYERS, views, strict=True))
        self.scheduler = Scheduler(config, cache, StructuredOutputManager(config), TOKENS)
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache)
        self.connector.register_kv_caches(self.layers)
        kv_cache_utils.init_none_hash(sha256)
        self.hasher = kv_cache_utils.get_request_block_hasher(TOKENS, sha256)

    def step(self, seen):
        """A block's KV is its first token. `seen` gets that of the blocks that are not computed."""
        output, connector = self.scheduler.schedule(), self.connector
        connector.handle_preemptions(output.kv_connector_metadata)
        connector.bind_connector_metadata(output.kv_connector_metadata)
        connector.start_load_kv(None)
        for request in output.scheduled_new_reqs:
            for place, block in enumerate(request.block_ids[0]):
                if place * TOKENS < request.num_computed_tokens:
                    seen.append([layer[block].unique().tolist() for layer in self.layers.values()])
                else:
                    for number, layer in enumerate(self.layers.values()):
                        layer[block] = request.prompt_token_ids[place * TOKENS] + number
        connector.wait_for_save()
        _, received = connector.get_finished(output.finished_req_ids)
        reports = KVConnectorOutput(
            finished_recving=received,
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )
        names = list(output.num_scheduled_tokens)
        results = ModelRunnerOutput(
            req_ids=names, sampled_token_ids=[[1] for _ in names], kv_connector_output=reports
        )
        self.scheduler.update_from_output(output, results)

    def serve(self, name, prompt):
        parameters, seen = SamplingParams(max_tokens=2), []
        self.scheduler.add_request(
            Request(name, prompt, parameters, None, block_hasher=self.hasher)
        )
        for _ in range(8):
            self.step(seen)
        assert not self.scheduler.get_num_unfinished_requests()
        return seen


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("settings", [{}, {"codec": "lossless"}])
def test_a_prefix_that_the_gpu_has_lost_comes_back_from_the_host(tmp_path, settings):
    engine, prefix = Engine(tmp_path, settings), list(range(4 * TOKENS))
    assert type(engine.connector.connector_worker.worker).__module__ == "kvferry.integrations.vllm"
    assert engine.serve("first", [*prefix, 5]) == []
    # This one takes every block of the GPU.
    assert engine.serve("long", [200] * 150) == [] and engine.serve("longer", [220] * 150) == []
    assert all(layer[1:].min() >= 200 for layer in engine.layers.values())
    assert engine.serve("again", [*prefix, 6]) == [
        [[token], [token + 1]] for token in prefix[::TOKENS]
    ]
    engine.connector.shutdown()
    engine.scheduler.shutdown()
