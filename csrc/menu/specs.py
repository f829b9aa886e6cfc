"""Writes the C++ that follows from the table of epilogues."""

from collections.abc import Iterable

from .epilogues import EPILOGUES, INDEX, TILE, Epilogue


def header(epilogue: Epilogue) -> str:
    """The struct that its functor derives from."""
    inputs = {name: "int" if kind == INDEX else "float" for name, kind in epilogue.inputs.items()}
    of_tiles = [name for name, kind in epilogue.outputs.items() if kind == TILE]
    of_elements = [name for name in epilogue.outputs if name not in of_tiles]
    constants = {
        "Scalars": len(epilogue.scalars),
        "Accumulators": epilogue.accumulators,
        "HasBias": spell(epilogue.bias),
        "TakesGroups": spell(epilogue.takes_groups),
        "PadsRows": spell(epilogue.pads_rows),
    }
    lines = [
        f"using Inputs = Fields<{_prefixed('Field', epilogue.inputs.values())}>;",
        f"using Outputs = Fields<{_prefixed('Field', epilogue.outputs.values())}>;",
        f"using Activations = ActivationList<{_prefixed('Activation', epilogue.activations)}>;",
        *(f"static constexpr auto k{name} = {value};" for name, value in constants.items()),
        _struct("In", inputs | dict.fromkeys(epilogue.scalars, "float")),
        _struct("Out", dict.fromkeys(of_elements, "float")),
        _struct("TileOut", dict.fromkeys(of_tiles, "float")),
    ]
    body = "".join(f"  {line}\n" for line in lines)
    return f"""// Generated from csrc/menu/epilogues.py.
#pragma once

#include "kernels/sm90/epilogues/functor.cuh"

namespace cutlass_ops::spec {{
struct {epilogue.type_name} : Functor {{
{body}}};
}}
"""


def table() -> str:
    """The definition of epilogue_specs()."""

    def fields(kinds: dict[str, str]) -> str:
        return braces(f'{{"{name}", Field::{kind}}}' for name, kind in kinds.items())

    def entry(own: Epilogue) -> str:
        flags = map(spell, (own.bias, own.takes_groups, own.pads_rows))
        activations = braces([_prefixed("Activation", own.activations)])
        lists = fields(own.inputs), fields(own.outputs), activations
        return braces(
            [f'"{own.name}"', *lists, len(own.scalars), own.accumulators, own.passes, *flags]
        )

    entries = "".join(f"    {entry(own)},\n" for own in EPILOGUES.values())
    return (
        "const std::vector<EpilogueSpec>& epilogue_specs() {\n"
        f"  static const std::vector<EpilogueSpec> specs{{\n{entries}  }};\n  return specs;\n}}\n"
    )


def spell(flag: bool) -> str:
    return str(flag).lower()


def braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _prefixed(enum: str, names: Iterable[str]) -> str:
    return ", ".join(f"{enum}::{name}" for name in names)


def _struct(name: str, types: dict[str, str]) -> str:
    """The driver reaches each member by its place."""
    members = "".join(
        f"    {own} {member};\n"
        f"    __device__ {own}& operator[](Index<{place}>) {{ return {member}; }}\n"
        for place, (member, own) in enumerate(types.items())
    )
    return f"struct {name} {{\n{members}  }};"
