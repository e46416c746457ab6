"""vLLM's planner, allocator, connectors and scheduler in one process, around a stand-in model."""

import copy
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
import vllm_setup
from vllm import ModelRegistry, SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

TOKENS, LONGEST = 64, 640
TYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "fp8": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


class StandIn(torch.nn.Module):
    """vLLM takes it for a model that generates text, and never runs it."""

    supports_pp = True

    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def make_empty_intermediate_tensors(self, batch_size, dtype, device): ...
    def forward(self, input_ids, positions, intermediate_tensors=None): ...
    def compute_logits(self, hidden_states): ...


ModelRegistry.register_model("StandIn", StandIn)


def _layer(manager, spec, setting, **parameters):
    config = interface.ManagerConfig(manager, manager.Params(**parameters))
    return SimpleNamespace(config=interface.KVCacheLayerConfig(config, spec), setting=setting)


def _stored_as(setting):
    mode = interface.get_kv_quant_mode(setting)
    return {"dtype": torch.uint8 if mode else TYPES[setting], "kv_quant_mode": mode}


def attention(setting="bfloat16", heads=2, window=None, **fields):
    fields = {"head_size": 128} | _stored_as(setting) | fields
    spec = interface.AttentionSpec(block_size=TOKENS, num_kv_heads=heads, **fields)
    if window:
        return _layer(managers.SlidingWindowManager, spec, setting, sliding_window=window)
    return _layer(managers.FullAttentionManager, spec, setting)


def latent(setting="bfloat16", width=576):
    spec = interface.MLAAttentionSpec(
        block_size=TOKENS, num_kv_heads=1, head_size=width, max_tp_shards=1, **_stored_as(setting)
    )
    return _layer(managers.FullAttentionManager, spec, setting)


def mamba(nbytes):
    spec = interface.MambaSpec(TOKENS, shapes=((nbytes // 2,),), dtypes=(torch.bfloat16,))
    return _layer(managers.MambaManager, spec, "bfloat16", enable_prefix_caching=True)


def named(layers, suffix="attn", first=0):
    return {f"model.layers.{i}.{suffix}": each for i, each in enumerate(layers, first)}


def make_config(folder, settings, *, heads=2, role="kv_both", connector=None, **arguments):
    transformers.LlamaConfig(
        architectures=["StandIn"], num_hidden_layers=8, num_key_value_heads=heads
    ).save_pretrained(folder)
    transfer = KVTransferConfig(
        kv_connector=connector or "OffloadingConnector",
        kv_role=role,
        kv_connector_extra_config=settings,
    )
    defaults = {"block_size": TOKENS, "max_model_len": LONGEST, "dtype": "bfloat16"}
    arguments = EngineArgs(
        str(folder), skip_tokenizer_init=True, kv_transfer_config=transfer, **defaults | arguments
    )
    with (
        mock.patch.object(type(current_platform), "check_and_update_config"),
        mock.patch.object(type(current_platform), "device_count", return_value=8, create=True),
    ):
        return arguments.create_engine_config()


def _plan(config, layers, blocks):
    """The scheduler's cache, and each rank's."""
    groups = planning.get_global_kv_cache_groups(config, layers)
    config.cache_config.num_gpu_blocks = config.cache_config.num_gpu_blocks_override = blocks
    arguments = config, layers, [1 << 30] * len(layers), groups
    if hasattr(planning, "plan_kv_cache"):
        return planning.plan_kv_cache(*arguments)
    caches = planning.get_kv_cache_configs(*arguments)
    return kv_cache_utils.generate_scheduler_kv_cache_config(caches), caches


class Rank:
    def __init__(self, config, rank, cache, layers, kernel_tokens):
        config, self.cache, self.number = copy.deepcopy(config), cache, rank
        config.parallel_config.rank, self.layers = rank, layers
        for name, layer in layers.items():
            module = SimpleNamespace(kv_cache_dtype=layer.setting)
            config.compilation_config.static_forward_context[name] = module
        layout = interface.KVCacheLayout[config.cache_config.kv_cache_layout]
        sizes = kernel_tokens and [kernel_tokens] * len(cache.kv_cache_groups)
        self.views = allocate_kv_cache(cache, torch.device(vllm_setup.DEVICE), layout, sizes)
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache)
        self._tp = config.parallel_config.tensor_parallel_size
        self._all_heads = config.model_config.get_total_num_kv_heads()

    @property
    def spec(self):
        return self.connector.connector_worker.spec

    @property
    def worker(self):
        return self.connector.connector_worker.worker

    def page(self, name, block):
        """As [kernel block, head, token, content], in the layer's real type."""
        view = self.views[name].unflatten(0, (self.cache.num_blocks, -1))
        return view.view(TYPES[self.layers[name].setting])[block]

    def kv(self, name, seed):
        """What the model would compute. It depends on the head, and not on the rank."""
        page, first = self.page(name, 0), 0
        if type(self.layers[name].config.spec) is interface.AttentionSpec:
            first = self.number % self._tp * self._all_heads // self._tp
        heads = [
            torch.randn(
                page[:, 0].shape,
                generator=torch.Generator().manual_seed(zlib.crc32(f"{name} {seed} {h}".encode())),
            )
            for h in range(first, first + page.shape[1])
        ]
        return torch.stack(heads, 1).to(page.dtype).to(page.device)

    def error(self, name, block, seed):
        """Of a block, relative to the length of what the model computed."""
        expected = self.kv(name, seed).float()
        return float((self.page(name, block).float() - expected).norm() / expected.norm())

    def move(self, is_store, blocks, chunks, starts=None):
        """Runs one job, with a list of blocks for each group, and returns its result."""
        caches = self.connector.connector_worker._kv_caches
        job = vllm_setup.job(caches, blocks, starts or [0] * len(blocks), chunks)
        self.worker.submit_store(0, *job) if is_store else self.worker.submit_load(0, *job[::-1])
        self.worker.wait({0})
        (result,) = self.worker.get_finished()
        return result


class Engine:
    def __init__(self, folder, stages, settings, *, tp=1, layout="LBNHC", blocks=12, **options):
        """Each stage is a dict of layers, with as many heads as one rank has."""
        settings = {"cpu_bytes_to_use": 1 << 25} | settings
        kernel_tokens, is_mla = options.pop("kernel_tokens", None), options.pop("is_mla", False)
        sizes = {"tensor_parallel_size": tp, "pipeline_parallel_size": len(stages)}
        config = make_config(
            folder, settings, distributed_executor_backend="mp", **sizes, **options
        )
        config.cache_config.kv_cache_layout = layout
        stages = [stage for stage in stages for _ in range(tp)]
        layers = [{name: layer.config for name, layer in stage.items()} for stage in stages]
        # The ranks register side by side, as they must to share one region.
        barrier, package = threading.Barrier(len(stages), timeout=60), "vllm.v1.kv_offload"
        with (
            mock.patch.object(type(config.model_config), "use_mla", is_mla),
            mock.patch(f"{package}.cpu.spec._all_workers_barrier", barrier.wait),
            mock.patch(f"{package}.tiering.spec._reject_workers_across_nodes"),
            ThreadPoolExecutor(len(stages)) as threads,
        ):
            whole, caches = _plan(config, layers, blocks)
            self.ranks = [
                Rank(config, rank, *each, kernel_tokens)
                for rank, each in enumerate(zip(caches, stages, strict=True))
            ]
            list(
                threads.map(lambda rank: rank.connector.register_kv_caches(rank.views), self.ranks)
            )
            self.scheduler = Scheduler(config, whole, StructuredOutputManager(config), TOKENS)
        self.spec, self.compute, self._requests = self.ranks[0].spec, Rank.kv, 0
        self._aggregator = KVOutputAggregator(len(stages))
        kv_cache_utils.init_none_hash(sha256)

    def _forward(self, rank, output, errors):
        """Computes the new blocks. `errors` gets those of the rest, by place in the request."""
        for request in output.scheduled_new_reqs:
            for group, blocks in zip(rank.cache.kv_cache_groups, request.block_ids, strict=True):
                for place, block in enumerate(blocks):
                    seed = request.prompt_token_ids[place * TOKENS]
                    for name in group.layer_names if block else ():
                        if place * TOKENS < request.num_computed_tokens:
                            errors.setdefault(place, []).append(rank.error(name, block, seed))
                        else:
                            rank.page(name, block).copy_(self.compute(rank, name, seed))

    def step(self, errors):
        output, results = self.scheduler.schedule(), []
        names = list(output.num_scheduled_tokens)
        for rank in self.ranks:
            connector, metadata = rank.connector, copy.deepcopy(output.kv_connector_metadata)
            connector.handle_preemptions(metadata)
            connector.bind_connector_metadata(metadata)
            connector.start_load_kv(None)
            self._forward(rank, output, errors)
            connector.wait_for_save()
            rank.worker.wait(set(getattr(rank.worker, "_jobs", ())))
            reports = KVConnectorOutput(
                finished_recving=connector.get_finished(output.finished_req_ids)[1],
                kv_connector_worker_meta=connector.build_connector_worker_meta(),
            )
            sampled = [[1] for _ in names]
            results.append(
                ModelRunnerOutput(
                    req_ids=names, sampled_token_ids=sampled, kv_connector_output=reports
                )
            )
        self.scheduler.update_from_output(output, self._aggregator.aggregate(results))

    def serve(self, first, blocks):
        """Serves a prompt that counts up from `first`. Returns each cached block's worst error."""
        prompt, errors = list(range(first, first + blocks * TOKENS + 1)), {}
        hasher = kv_cache_utils.get_request_block_hasher(TOKENS, sha256)
        self._requests += 1
        self.scheduler.add_request(
            Request(
                str(self._requests), prompt, SamplingParams(max_tokens=2), None, block_hasher=hasher
            )
        )
        for _ in range(5000):
            if not self.scheduler.get_num_unfinished_requests():
                break
            self.step(errors)
        assert not self.scheduler.get_num_unfinished_requests()
        for _ in range(3):
            self.step(errors)
        # A NaN must not pass for a small error.
        return [float(torch.tensor(each).max()) for _, each in sorted(errors.items())]

    def forget(self):
        """Empties the GPU's cache, and wipes it so that nothing left there can pass for a load."""
        assert self.scheduler.reset_prefix_cache()
        for rank in self.ranks:
            for view in rank.views.values():
                view.zero_()
        # vLLM itself leaves no such work behind, so a load does not wait for it.
        torch.get_device_module(vllm_setup.DEVICE).synchronize()

    def reload(self, first=0, blocks=4):
        """Serves a new prompt twice. The second time, only the host has its KV."""
        assert self.serve(first, blocks) == []
        self.forget()
        return self.serve(first, blocks)

    def shutdown(self):
        for rank in self.ranks:
            rank.connector.shutdown()
        self.scheduler.shutdown()
