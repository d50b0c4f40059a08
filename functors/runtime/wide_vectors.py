"""numba's compiler, with leave to use the CPU's widest vectors.

On Intel's servers LLVM keeps to 256 bits unless a function asks for more. The width changes no
result, since no additions are reordered. This module imports numba, so it is imported on first use.
"""

from __future__ import annotations

from typing import Any

from numba.core import compiler, compiler_machinery, lowering, typed_passes


class _Lower(lowering.Lower):  # type: ignore[misc]
    def pre_lower(self) -> None:
        super().pre_lower()
        # llvmlite's own `add` takes only the attributes that it lists.
        set.add(self.builder.function.attributes, '"prefer-vector-width"="512"')


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(typed_passes.NativeLowering):  # type: ignore[misc]
    _name = "trainmap_lowering"
    lowering_class = _Lower


class WideCompiler(compiler.Compiler):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        [manager] = super().define_pipelines()
        manager.passes = [
            (_Lowering if step is typed_passes.NativeLowering else step, description)
            for step, description in manager.passes
        ]
        manager.finalize()
        return [manager]
