"""A trace in the form in which Kineto writes one for CUDA, with chosen times."""

import itertools
import json

from support.stored_runs import write_run

HOST, AUTOGRAD = 4100, 4177
GEMM = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64_warpgroupsize1x1x1_execute"
GELU = (
    "void at::native::vectorized_elementwise_kernel<8, at::native::GeluCUDAKernelImpl(at::Tensor"
    "IteratorBase&, at::native::GeluType)::{lambda(c10::BFloat16)#1}, std::array<char*, 2ul> >(int)"
)
LOADER = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
_ORIGIN_US = 338_855_875_550.046


class CudaTrace:
    """Times are given in milliseconds."""

    def __init__(self):
        self.events = [
            {"ph": "M", "name": "process_labels", "pid": 0, "tid": 0, "args": {"labels": "GPU 0"}},
            {"ph": "i", "s": "g", "name": "Record Window End", "pid": "", "tid": "", "ts": 0},
        ]
        self.parts = {}
        self._ids = itertools.count(1)

    def add(self, category, name, start, end, tid=HOST, **args):
        pid = HOST if tid in (HOST, AUTOGRAD) else 0
        times = {"ts": _ORIGIN_US + start * 1e3, "dur": (end - start) * 1e3}
        self.events.append(
            {
                "ph": "X",
                "cat": category,
                "name": name,
                "pid": pid,
                "tid": tid,
                **times,
                "args": args,
            }
        )

    def step(self, step, end, **parts):
        """`parts` has the time at which each begins."""
        self.add("user_annotation", f"stepmeter: end of step {step}", end, end + 0.004)
        self.parts[step] = [[part, (at - end) * 1e3] for part, at in parts.items()]

    def launch(self, operator, at, name, start, end, category="kernel", tid=HOST, stream=7):
        ids = {"External id": next(self._ids), "correlation": 1000 + next(self._ids)}
        self.add("cpu_op", operator, at, at + 0.03, tid, **{"External id": ids["External id"]})
        self.add("cuda_runtime", "cudaLaunchKernel", at + 0.01, at + 0.02, tid, cbid=211, **ids)
        self.add(category, name, start, end, stream, device=0, stream=stream, **ids)
        flow = {"ph": "s", "id": ids["correlation"], "cat": "ac2g", "name": "ac2g", "pid": HOST}
        self.events.append(flow | {"tid": tid, "ts": _ORIGIN_US + at * 1e3})

    def write(self, path):
        path.parent.mkdir(exist_ok=True)
        content = {"schemaVersion": 1, "stepmeter_parts": self.parts, "traceEvents": self.events}
        path.write_text(json.dumps(content | {"traceName": str(path)}))
        return path


def two_steps():
    """Steps 5 and 6 take 100 ms each, with a save of 50 ms between. The GPU runs for 56 and 61."""
    trace = CudaTrace()
    for step, t in ((5, 0), (6, 150)):
        before = {"pause": t - 50} if t else {"other": 0}
        trace.step(
            step, t + 100, **before, data=t, forward=t + 20, backward=t + 70, optimizer=t + 90
        )
        trace.add("user_annotation", LOADER, t + 1, t + 19)
        trace.launch("aten::mm", t + 20, GEMM, t + 20.05, t + 40)
        trace.launch("aten::gelu", t + 21, GELU, t + 40.05, t + 45)
        trace.add("cpu_op", "aten::item", t + 22, t + 45.2)
        trace.add("cpu_op", "aten::_local_scalar_dense", t + 22.1, t + 45.15)
        trace.add("cuda_runtime", "cudaStreamSynchronize", t + 22.2, t + 45.1)
        trace.launch("aten::add", t + 60, GELU, t + 60.05, t + 70.15)
        trace.launch("aten::mm", t + 70, GEMM, t + 70.15, t + 85, tid=AUTOGRAD)
        trace.launch("c10d::allreduce_", t + 71, "ncclDevKernel", t + 80, t + 90, stream=20)
        trace.add("user_annotation", "Optimizer.step#AdamW.step", t + 90, t + 99.5)
        trace.add("gpu_user_annotation", "Optimizer.step#AdamW.step", t + 90, t + 100, tid=7)
        trace.add("cuda_runtime", "cudaMalloc", t + 91, t + 98)
        # The last step's kernels outlast it.
        trace.launch(
            "aten::fill_", t + 98.5, "Memset", t + 98.85, t + 100 + 5 * bool(t), "gpu_memset"
        )
    trace.launch("aten::copy_", 110, "Memcpy DtoH", 111, 140, "gpu_memcpy")
    return trace


def profiled_run(path, trace, events=()):
    """The run has been moved since the trace was written."""
    event = {"kind": "profile", "step": 6, "path": "/elsewhere/t.json", "text": "Profiled"}
    run = write_run(path, [100.0] * 9, events=[*events, event])
    trace.write(run / "stepmeter-profiles/t.json")
    return run
