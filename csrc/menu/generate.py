"""Writes the C++ that follows from the menu: instantiations, the table and the launcher list."""

from collections.abc import Iterable, Sequence

from . import specs
from .epilogues import EPILOGUES
from .row import CUTLASS_2X, ELEMENT_BYTES, FAMILIES, SHALLOW, SLICED, WGMMA, Row
from .specs import braces, spell

_NOTICE = "// Generated from csrc/menu/rows.py.\n"


def batches(rows: Iterable[Row]) -> dict[str, list[Row]]:
    """Groups rows into named files, whose rows share their compiler flags.

    A row's file follows from that row alone, so changing or adding one recompiles one file. Parsing
    CUTLASS costs as much as several kernels, so only the slowest kinds have a file for each tile.
    """
    files: dict[str, list[Row]] = {}
    for row in rows:
        size = ELEMENT_BYTES[row.dtype]
        if row.family is not WGMMA:
            words = [row.kind, f"{8 * size}bit" if row.family in (CUTLASS_2X, SLICED) else ""]
        elif size == 2:
            words = [row.kind, row.variant or "x".join(map(str, row.tile))]
        else:
            words = ["wgmma", row.dtype]
        files.setdefault("_".join(filter(None, [f"sm{row.arch}", *words])), []).append(row)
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
    headers = ["math/scaled_math"] * rows[0].is_scaled
    headers += sorted({f"epilogues/{row.epilogue.name}" for row in rows if row.family is WGMMA})
    includes = "".join(f'#include "kernels/sm90/{name}.cuh"\n' for name in headers)
    return more_shapes + includes + _source(f"kernels/{rows[0].family.header}", body)


def table(
    rows: Sequence[Row],
    built: Sequence[Row],
    binary_archs: Sequence[int],
    ptx_archs: Sequence[int],
) -> str:
    """The definitions of compiled_menu() and epilogue_specs(), which need no CUDA."""
    entries = "".join(f"    {_entry(row, row in built)},\n" for row in rows)
    kinds = "".join(f"const Family& {kind}();\n" for kind in FAMILIES)
    return _source(
        "core/kernel.h",
        f"namespace families {{\n{kinds}}}\n{specs.table()}"
        "const Menu& compiled_menu() {\n"
        f"  static const Menu menu{{{{\n{entries}  }}, "
        f"{braces(binary_archs)}, {braces(ptx_archs)}}};\n  return menu;\n}}\n",
    )


def launchers(rows: Sequence[Row], built: Sequence[Row]) -> str:
    """The definition of launcher_at(), in the order of the table."""
    declarations = "".join(f"cudaError_t launch_{row.name}(const Launch&);\n" for row in built)
    pointers = braces(f"launch_{row.name}" if row in built else "nullptr" for row in rows)
    return _source(
        "kernels/common/launch.h",
        f"{declarations}Launcher launcher_at(int index) {{\n"
        f"  static constexpr Launcher kLaunchers[] = {pointers};\n"
        "  return kLaunchers[index];\n}\n",
    )


def _traits(row: Row) -> str:
    types, functor = {"Element": row.dtype}, ""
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
        values |= {"Width": row.instruction[1], "ThreeProducts": spell(row.math == "tf32x3")}
        values |= {"Pingpong": spell(row.kind == "pingpong"), "Ring": row.ring}
        values |= {"LeastN": row.widths.start, "StepN": row.widths.step}
        values |= {"StageRoom": row.stage_room, "Joins": spell(row.most_joined > 1)}
        values |= {"StagingBytes": row.staging_bytes, "StreamK": spell(row.kind == "streamk")}
        values |= {"Variant": spell(bool(row.variant)), "Gathers": spell(row.gathers)}
        values |= {"Grouped": f"Grouped::{row.grouped}", "Segments": row.most_segments}
        values |= {"LowRank": spell(row.takes_low_rank)}
        name = row.epilogue.type_name
        types["Spec"] = f"spec::{name}"
        arguments = "<kActivation>" * (len(row.epilogue.activations) > 1)
        functor = (
            f"  template <Activation kActivation> using Functor = epilogues::{name}{arguments};\n"
        )
    if row.is_scaled:
        values |= dict(zip(("ScaleStages", "ScalesInStage"), row.staged_scales, strict=True))
    if row.family in (SLICED, SHALLOW):
        values |= _axes("Warp", row.warp or row.tile)
        values |= {"Threads": row.threads, "Tensor": spell(row.kind == "dmma")}
    if row.family is CUTLASS_2X:
        values |= _axes("Warp", row.warp or row.tile) | _axes("Instruction", row.instruction)
        fast = "FastF32" if row.math == "tf32x3" else ""
        types["Operator"] = f"cutlass::arch::OpMultiplyAdd{fast}"
        types["Arch"] = f"cutlass::arch::Sm{row.arch}"
    return functor + "".join(
        [f"  using {name} = {value};\n" for name, value in types.items()]
        + [f"  static constexpr auto k{name} = {value};\n" for name, value in values.items()]
    )


def _entry(row: Row, built: bool) -> str:
    precision = row.math if row.math.startswith("tf32") else "ieee"
    return braces(
        [
            f'"{row.name}"',
            row.arch,
            f'"{row.kind}"',
            f"&families::{row.kind}()",
            f"DType::{row.dtype}",
            f"Precision::{precision}",
            _layout(row, 0),
            _layout(row, 1),
            braces(row.tile),
            row.widths.start,
            row.widths.step,
            braces(row.share),
            row.alignment,
            row.stages,
            row.stage_room,
            row.staging_bytes,
            row.most_joined,
            row.shared_bytes,
            row.blocks_per_sm,
            list(EPILOGUES).index(row.epilogue.name),
            f"Grouped::{row.grouped}",
            row.most_segments,
            spell(row.takes_low_rank),
            spell(row.gathers),
            spell(bool(row.variant)),
            spell(built),
        ]
    )


def _layout(row: Row, operand: int) -> str:
    if not row.layouts:
        return "Layout::any" if row.kind in ("direct", "plain") else "Layout::either"
    return "Layout::row" if row.layouts[operand] == "r" else "Layout::col"


def _axes(prefix: str, shape: Sequence[int]) -> dict[str, object]:
    return {prefix + axis: extent for axis, extent in zip("MNK", shape, strict=False)}


def _source(header: str, body: str) -> str:
    return f'{_NOTICE}#include "{header}"\n\nnamespace cutlass_ops {{\n{body}}}\n'
