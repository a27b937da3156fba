"""Builds the native libraries: the PTX interpreter, and a libcuda and a libcublas that call Python methods."""

import ctypes
import fcntl
import hashlib
import inspect
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, TypeVar

Method = TypeVar("Method", bound=Callable[..., Any])

Word = Annotated[int, "64 bits"]
"""A pointer, a handle or a size. A plain `int` in an exported method is 32 bits."""

DRIVER, CUBLAS, INTERPRETER = "libcuda.so.1", "libcublas.so.13", "interpreter.so"

_MACHINE = Path(__file__).with_name("machine")
# The rounding mode changes only around a handler, so this lacks -frounding-math, which keeps `fma` from vector code.
_OPTIONS = (
    *("-std=c++17", "-O2", "-ftree-vectorize", "-fvect-cost-model=cheap", "-fPIC", "-fwrapv", "-fno-strict-aliasing"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-Wno-psabi"),
    *(["-march=x86-64-v3"] if platform.machine() == "x86_64" else []),
)
# Declared here, so that the stand-in is the same file for every version of Python.
_PYTHON_API = """
extern "C" {
void* PyObject_CallFunction(void*, const char*, ...);
long long PyLong_AsLongLong(void*);
double PyFloat_AsDouble(void*);
void Py_DecRef(void*);
int PyGILState_Ensure();
void PyGILState_Release(int);
}
struct Gil { int state = PyGILState_Ensure(); ~Gil() { PyGILState_Release(state); } };
struct Result { void* object; ~Result() { Py_DecRef(object); } };
"""
_PARAMETERS = {int: ("int", "i"), Word: ("long long", "L")}
# For each return annotation: the C type, and how a result becomes that. The values for an exception are Cython's.
_RESULTS = {
    int: ("int", "Result result{CALL}; return result.object ? PyLong_AsLongLong(result.object) : -1;"),
    Word: ("long long", "Result result{CALL}; return result.object ? PyLong_AsLongLong(result.object) : 0;"),
    float: ("float", "Result result{CALL}; return result.object ? PyFloat_AsDouble(result.object) : 0;"),
}
_OBJECT_RESULT = "void*", "return CALL;"


def exported(name: str) -> Callable[[Method], Method]:
    """Mark a method as the body of the C function of this name, whose types its annotations give."""

    def mark(method: Method) -> Method:
        method.c_name = name  # type: ignore[attr-defined]
        return method

    return mark


def exports(owner: object) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Yield the exported methods of a class or an object, each with its C name."""
    for _, method in inspect.getmembers(owner, lambda member: hasattr(member, "c_name")):
        yield method.c_name, method


def set_body(library: ctypes.CDLL, name: str, body: Callable[..., Any]) -> None:
    """Have an exported C function call this, for the rest of the process."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(body))
    ctypes.c_void_p.in_dll(library, f"{name}_body").value = id(body)


def build(cache: Path, owners: Mapping[str, Sequence[type]]) -> Path:
    """Return the folder with the libraries, built first if need be. `owners` has the classes that each one exports."""
    libraries = {
        library: _PYTHON_API + "".join(_c_function(*export) for owner in classes for export in exports(owner))
        for library, classes in owners.items()
    }
    sources = [libraries, *_OPTIONS, *(path.read_text("utf-8") for path in sorted(_MACHINE.iterdir()))]
    folder = cache / hashlib.sha256(repr(sources).encode()).hexdigest()[:24]
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            if not shutil.which("g++"):
                raise SystemExit("error: the stand-in driver needs g++")
            print("Building the stand-in driver, once", file=sys.stderr)
            objects = {source: folder / f"{source.stem}.o" for source in sorted(_MACHINE.glob("*.cpp"))}
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                list(pool.map(lambda source: _compile("-c", source, "-o", objects[source]), objects))
            _compile("-shared", *objects.values(), "-o", folder / INTERPRETER)
            for library, text in libraries.items():
                (source := folder / f"{library}.cpp").write_text(text, "utf-8")
                _compile("-shared", f"-Wl,-soname,{library}", source, "-o", folder / library)
            (folder / "complete").touch()
    return folder


def _compile(*arguments: str | Path) -> None:
    subprocess.run(["g++", *_OPTIONS, *arguments], check=True)


def _c_function(name: str, method: Callable[..., Any]) -> str:
    """Return the source of a C function that passes its arguments to the Python object in `NAME_body`."""
    signature = inspect.signature(method)
    kinds = [_PARAMETERS[parameter.annotation] for parameter in list(signature.parameters.values())[1:]]
    result, statements = _RESULTS.get(signature.return_annotation, _OBJECT_RESULT)
    parameters = ", ".join(f"{kind} a{at}" for at, (kind, _) in enumerate(kinds))
    arguments = "".join(f", a{at}" for at in range(len(kinds)))
    call = f'PyObject_CallFunction({name}_body, "({"".join(code for _, code in kinds)})"{arguments})'
    body = statements.replace("CALL", call)
    return f'extern "C" {{ void* {name}_body; {result} {name}({parameters}) {{ Gil gil; {body} }} }}\n'
