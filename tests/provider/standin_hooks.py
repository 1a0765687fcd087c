"""Runs the launches that the stand-in driver receives on Triton's interpreter."""

import contextlib
import ctypes
import os
import re
import struct
import traceback
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

import numpy as np
import onnx
import onnxruntime

from onnxopt.custom_ops.devices.cuda_device import CudaDevice
from onnxopt.custom_ops.devices.device import Call
from onnxopt.custom_ops.devices.interpreter import Interpreter
from onnxopt.models import model_files
from onnxopt.models.regions import read_regions
from tests.provider import standin

NO_BINARY_FOR_GPU, NOT_FOUND, LAUNCH_FAILED = 209, 500, 719


class Description(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("kernel", "threads", "shared_bytes", "waits")),
        ("parameter_count", c_int),
        ("parameter_bytes", c_int * 512),
    )


Describe = ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t, c_char_p, c_int, POINTER(Description))
Launch = ctypes.CFUNCTYPE(c_int, c_int, c_uint, POINTER(c_uint64))


@contextlib.contextmanager
def installed():
    hooks = Hooks()
    open_session, launch = onnxruntime.InferenceSession.__init__, CudaDevice._launch

    def learning_open(session, path_or_bytes, *arguments, **keywords):
        hooks.unread_model = path_or_bytes
        open_session(session, path_or_bytes, *arguments, **keywords)

    def learning_launch(device, call):
        hooks.learn(call.kernel, *call.compiled)
        launch(device, call)

    onnxruntime.InferenceSession.__init__, CudaDevice._launch = learning_open, learning_launch
    callbacks = Describe(_reporting(hooks.describe)), Launch(_reporting(hooks.launch))
    standin.library().standin_set_hooks(*callbacks)
    try:
        yield
    finally:
        if hooks.interpreter:
            hooks.interpreter.close()


def _reporting(hook):
    def call(*arguments):
        try:
            return hook(*arguments) or 0
        except BaseException:
            os.write(2, f"stand-in violation in a hook:\n{traceback.format_exc()}".encode())
            return LAUNCH_FAILED

    return call


class Hooks:
    def __init__(self):
        self.unread_model = None
        self.known = {}  # code -> (Kernel, Binary, which argument is the launch's `rows`)
        self.loaded = []
        self.interpreter = None
        self.driver = standin.library()
        self.driver.standin_image_bytes.restype = c_size_t
        self.driver.standin_locate.restype = c_void_p

    def learn(self, kernel, binary, code, rows=None):
        self.known.setdefault(code[: self.driver.standin_image_bytes(code)], (kernel, binary, rows))

    def read_model(self):
        source, self.unread_model = self.unread_model, None
        model = model_files.load(onnx.load_from_string(source) if type(source) is bytes else source)
        for region in read_regions(model):
            plan = region.plan
            rows = _rows_arguments(plan)
            for target in plan.targets:
                for index, binary in enumerate(target.binaries):
                    span = binary.code
                    code = region.blobs[span.position][span.offset :][: span.length].tobytes()
                    self.learn(plan.kernels[index], binary, code, rows.get(index))

    def describe(self, image, length, entry, capability, found):
        code = ctypes.string_at(image, length)
        if code not in self.known and self.unread_model is not None:
            self.read_model()
        kernel, binary, rows = self.known[code]
        read = _read_cubin if code.startswith(b"\x7fELF") else _read_ptx
        if (facts := read(code, entry.decode())) is None:
            return NOT_FOUND
        version, threads, sizes = facts
        if version > capability or (read is _read_cubin and version // 10 != capability // 10):
            return NO_BINARY_FOR_GPU
        # What the code itself takes must be what the plan passes.
        planned = [4 if p.type in ("i32", "fp32") else 8 for p in kernel.parameters]
        assert sizes == planned + [8] * binary.null_pointers, (sizes, kernel.parameters)
        found[0] = Description(
            len(self.loaded),
            threads,
            binary.shared_bytes,
            binary.waits,
            len(sizes),
            (c_int * 512)(*sizes),
        )
        self.loaded.append((kernel, rows, len(sizes)))
        return None

    def launch(self, index, blocks, given):
        kernel, rows, count = self.loaded[index]
        assert not any(given[len(kernel.parameters) : count]), "the added pointers must be null"
        if self.interpreter is None:
            self.interpreter = Interpreter(large_tiles=os.environ["STANDIN_LARGE_TILES"] == "1")
        copies, arguments = {}, []
        for parameter, value in zip(kernel.parameters, given, strict=False):
            if parameter.type.startswith("*"):
                value = self.translate(value, copies)
            elif parameter.type != "fp32":
                value = (ctypes.c_int32 if parameter.type == "i32" else ctypes.c_int64)(value).value
            arguments.append(value)
        self.interpreter.launch(
            Call(kernel, blocks, tuple(arguments), 0 if rows is None else arguments[rows])
        )
        for data, address in copies.values():
            data[:] = self.interpreter.read(address, data.size)
            self.interpreter.free(address)

    def translate(self, pointer, copies):
        """Return where `pointer` points in the interpreter's copy of its allocation."""
        start, length = c_uint64(), c_size_t()
        host = self.driver.standin_locate(c_uint64(pointer), byref(start), byref(length))
        assert host or pointer == 0, f"{pointer:#x} points into no live allocation"
        if start.value not in copies:
            data = np.frombuffer((ctypes.c_uint8 * length.value).from_address(host or 1), np.uint8)
            address = self.interpreter.allocate(data.size)
            self.interpreter.write(address, data)
            copies[start.value] = data, address
        return copies[start.value][1] + pointer - start.value


def _rows_arguments(plan):
    """For each kernel that has one, the argument that equals `rows` in all of its launches."""
    candidates = {}
    for launch in (launch for step in plan.steps for launch in step.launches):
        equal = {
            index
            for index, argument in enumerate(launch.arguments)
            if argument.type in ("i32", "i64") and argument.value == launch.rows
        }
        candidates[launch.kernel] = candidates.get(launch.kernel, equal) & equal
    return {kernel: min(equal) for kernel, equal in candidates.items() if equal}


def _read_ptx(code, entry):
    """Return the architecture, the threads in a block and the size of each parameter."""
    text = code.decode()
    header = re.search(rf"\.entry {re.escape(entry)}\((.*?)\)\s*\.reqntid (\d+)", text, re.DOTALL)
    if header is None:
        return None
    sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", header[1])]
    return int(re.search(r"\.target sm_(\d+)", text)[1]), int(header[2]), sizes


def _read_cubin(code, entry):
    """Likewise, from the records in the entry's section .nv.info."""
    table, flags, _, _, _, stride, count, names = struct.unpack_from("<QI6H", code, 0x28)
    sections = [struct.unpack_from("<I20xQQ", code, table + i * stride) for i in range(count)]
    wanted = f".nv.info.{entry}\0".encode()
    spans = [s[1:] for s in sections if code.startswith(wanted, sections[names][1] + s[0])]
    if not spans:
        return None
    at, end = spans[0][0], sum(spans[0])
    threads, sizes = 0, {}
    while at < end:
        form, attribute, length = struct.unpack_from("<BBH", code, at)
        if attribute == 0x10:  # the required block size
            (threads,) = struct.unpack_from("<I", code, at + 4)
        elif attribute == 0x17:  # a parameter
            ordinal, packed = struct.unpack_from("<4xH2xI", code, at + 4)
            sizes[ordinal] = packed >> 18
        at += 4 + (length if form == 4 else 0)
    version = (flags >> 8 if code[8] >= 8 else flags) & 0xFF  # by the ELF's ABI version
    return version, threads, [sizes[ordinal] for ordinal in sorted(sizes)]
