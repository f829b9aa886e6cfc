"""Writes the C++ that follows from the menu: instantiations, the table and the launcher list."""

from collections.abc import Iterable, Sequence

from .row import ELEMENT_BYTES, FAMILIES, SHALLOW, SLICED, V2, WGMMA, Row

_NOTICE = "// Generated from csrc/menu/rows.py.\n"


def batches(rows: Iterable[Row]) -> dict[str, list[Row]]:
    """Groups rows into named files, whose rows share their compiler flags.

    A row's file follows from that row alone, so changing or adding one recompiles one file. Parsing
    CUTLASS costs as much as several kernels, so only the slowest kinds have a file for each tile.
    """
    files: dict[str, list[Row]] = {}
    for row in rows:
        words = [f"sm{row.arch}", row.kind]
        if row.variant:
            words.append(row.variant)
        elif row.family is WGMMA and ELEMENT_BYTES[row.dtype] == 2:
            words.append("x".join(map(str, row.tile)))
        elif row.family in (WGMMA, V2, SLICED):
            words.append(row.math)
        files.setdefault("_".join(words), []).append(row)
    return files


def instantiations(rows: Sequence[Row]) -> str:
    """The source of one file of kernels."""
    body = "".join(
        f"struct {row.name} {{\n{_traits(row)}}};\n"
        f"cudaError_t launch_{row.name}(const Launch& launch) {{\n"
        f"  return {row.family.namespace}::launch<{row.name}>(launch);\n}}\n"
        for row in rows
    )
    has_rare_width = any(row.has_rare_width for row in rows)
    # These take long to parse, so only the files that need them ask.
    more_shapes = "#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED\n" * has_rare_width
    scaled_math = '#include "kernels/sm90/scaled_math.cuh"\n' * rows[0].is_scaled
    return more_shapes + scaled_math + _source(f"kernels/{rows[0].family.header}", body)


def table(
    rows: Sequence[Row],
    built: Sequence[Row],
    binary_archs: Sequence[int],
    ptx_archs: Sequence[int],
) -> str:
    """The definition of compiled_menu(), which needs no CUDA."""
    entries = "".join(f"    {_entry(row, row in built)},\n" for row in rows)
    kinds = "".join(f"const Family& {kind}();\n" for kind in FAMILIES)
    return _source(
        "core/kernel.h",
        f"namespace families {{\n{kinds}}}\n"
        "const Menu& compiled_menu() {\n"
        f"  static const Menu menu{{{{\n{entries}  }}, "
        f"{_braces(binary_archs)}, {_braces(ptx_archs)}}};\n  return menu;\n}}\n",
    )


def launchers(rows: Sequence[Row], built: Sequence[Row]) -> str:
    """The definition of launcher_at(), in the order of the table."""
    declarations = "".join(f"cudaError_t launch_{row.name}(const Launch&);\n" for row in built)
    pointers = _braces(f"launch_{row.name}" if row in built else "nullptr" for row in rows)
    return _source(
        "kernels/common/launch.h",
        f"{declarations}Launcher launcher_at(int index) {{\n"
        f"  static constexpr Launcher kLaunchers[] = {pointers};\n"
        "  return kLaunchers[index];\n}\n",
    )


def _traits(row: Row) -> str:
    types = {"Element": row.dtype}
    values: dict[str, object] = {
        "LayoutA": _layout(row, 0),
        "LayoutB": _layout(row, 1),
        "Alignment": row.alignment,
        "Stages": row.stages,
        "SharedBytes": row.shared_bytes,
        "BlocksPerSm": row.blocks_per_sm,
        **_axes("Tile", row.tile),
    }
    if row.family is WGMMA:
        values |= {"Width": row.instruction[1], "ThreeProducts": str(row.math == "tf32x3").lower()}
        values |= {"Pingpong": str(row.kind == "pingpong").lower(), "Ring": row.ring}
        values |= {"LeastN": row.widths.start, "StepN": row.widths.step}
        values |= {"StageRoom": row.stage_room, "Joins": str(row.most_joined > 1).lower()}
        values |= {"StreamK": str(row.kind == "streamk").lower()}
        values |= {"FusedOp": f"Epilogue::Op::{row.fused_op}"}
        values |= {"Variant": str(bool(row.variant)).lower()}
    if row.is_scaled:
        values |= dict(zip(("ScaleStages", "ScalesInStage"), row.staged_scales, strict=True))
    if row.family in (SLICED, SHALLOW):
        values |= _axes("Warp", row.warp or row.tile)
        values |= {"Threads": row.threads, "Tensor": str(row.kind == "dmma").lower()}
    if row.family is V2:
        values |= _axes("Warp", row.warp or row.tile) | _axes("Instruction", row.instruction)
        fast = "FastF32" if row.math == "tf32x3" else ""
        types["Operator"] = f"cutlass::arch::OpMultiplyAdd{fast}"
        types["Arch"] = f"cutlass::arch::Sm{row.arch}"
    return "".join(
        [f"  using {name} = {value};\n" for name, value in types.items()]
        + [f"  static constexpr auto k{name} = {value};\n" for name, value in values.items()]
    )


def _entry(row: Row, built: bool) -> str:
    precision = row.math if row.math.startswith("tf32") else "ieee"
    return _braces(
        [
            f'"{row.name}"',
            row.arch,
            f'"{row.kind}"',
            f"&families::{row.kind}()",
            f"DType::{row.dtype}",
            f"Precision::{precision}",
            _layout(row, 0),
            _layout(row, 1),
            _braces(row.tile),
            row.widths.start,
            row.widths.step,
            _braces(row.share),
            row.alignment,
            row.stages,
            row.stage_room,
            row.most_joined,
            row.shared_bytes,
            row.blocks_per_sm,
            f"Epilogue::Op::{row.fused_op}",
            str(built).lower(),
        ]
    )


def _layout(row: Row, operand: int) -> str:
    if not row.layouts:
        return "Layout::any" if row.kind in ("direct", "plain") else "Layout::either"
    return "Layout::row" if row.layouts[operand] == "r" else "Layout::col"


def _axes(prefix: str, shape: Sequence[int]) -> dict[str, object]:
    return {prefix + axis: extent for axis, extent in zip("MNK", shape, strict=False)}


def _braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _source(header: str, body: str) -> str:
    return f'{_NOTICE}#include "{header}"\n\nnamespace cutlass_ops {{\n{body}}}\n'
