"""What our Triton kernels need of Inductor. It lasts for the whole process."""

from typing import Any

from torch._higher_order_ops import triton_kernel_wrap

from torchchat.exporter.aoti.patching import replace


def remember_kernel_analyses() -> None:
    """To learn what a Triton kernel writes, torch builds its IR again at every call in every pass."""
    modules: dict[str, Any] = {}
    functions: dict[int, Any] = {}

    def generate(original: Any, kernel: Any, arguments: dict[str, Any], descriptors: Any) -> Any:
        # Impure assembly would make every input count as written. Chaining's touches no tensor.
        arguments = arguments | ({"CHAINED": False} if "CHAINED" in arguments else {})
        constants = {name: value for name, value in arguments.items() if isinstance(value, int | float | str)}
        key = f"{kernel.fn.__name__} {constants}"  # each call has its own wrapper around the kernel
        if key not in modules:
            modules[key] = original(kernel, arguments, descriptors)
        return modules[key]

    def parse(original: Any, module: Any) -> Any:
        if id(module) not in functions:
            functions[id(module)] = original(module)
        return functions[id(module)]

    replace(triton_kernel_wrap, "generate_ttir", generate)
    replace(triton_kernel_wrap, "ttir_to_functions", parse)


def honour_register_limits() -> None:
    """Inductor has no way to pass Triton's `maxnreg`, so a kernel states it as its REGISTERS argument."""
    import triton

    def compile_kernel(original: Any, source: Any, target: Any, options: dict[str, Any]) -> Any:
        if "REGISTERS" in (names := source.fn.arg_names):
            options = options | {"maxnreg": source.constants[(names.index("REGISTERS"),)]}
        return original(source, target, options)

    replace(triton, "compile", compile_kernel)
