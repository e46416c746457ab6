"""PyTorch's arrays, streams and graphs, behind the methods of `DriverGpu`."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np


class TorchGpu:
    def __init__(self, torch, ordinal):
        self.torch, self.ordinal = torch, ordinal

    def tensor(self, values):
        """Through bytes, since PyTorch does not know the types of ml_dtypes."""
        as_bytes = self.torch.from_numpy(np.ascontiguousarray(values).view(np.uint8))
        return as_bytes.view(getattr(self.torch, values.dtype.name))

    def numpy(self, tensor):
        return tensor.view(self.torch.uint8).numpy().view(str(tensor.dtype).removeprefix("torch."))

    def array(self, values):
        return self.tensor(values).cuda(self.ordinal)

    def address(self, array):
        return array.data_ptr()

    def allocated_bytes(self):
        return self.torch.cuda.memory_allocated(self.ordinal)

    def pinned(self, values):
        tensor = self.tensor(values).pin_memory()
        return tensor, self.numpy(tensor)

    @contextmanager
    def registered(self, array):
        runtime = self.torch.cuda.cudart()
        assert int(runtime.cudaHostRegister(array.ctypes.data, array.nbytes, 0)) == 0
        yield
        assert int(runtime.cudaHostUnregister(array.ctypes.data)) == 0

    def write(self, array, values, stream=None):
        with self.torch.cuda.stream(stream):
            if np.isscalar(values):
                array.fill_(values)
            else:
                array.copy_(self.tensor(np.asarray(values)))

    def read(self, array):
        return self.numpy(array.cpu())

    def stream(self):
        stream = self.torch.cuda.Stream(self.ordinal)
        stream.wait_stream(self.torch.cuda.current_stream(self.ordinal))
        return stream

    def stall(self, stream=None):
        """Holds the stream back for about a third of a second."""
        with self.torch.cuda.device(self.ordinal), self.torch.cuda.stream(stream):
            self.torch.cuda._sleep(600_000_000)

    def synchronize(self):
        self.torch.cuda.synchronize(self.ordinal)

    @contextmanager
    def capture(self):
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            # With no stream given, kvferry must find the one that PyTorch is capturing.
            yield SimpleNamespace(stream=None, replay=graph.replay)
