"""Decode and prompt speed in the compact layout, against the affine one at the same width, in turns."""

import argparse

from harness import GRANITE, LARGE, Scorecard, in_turns
from trials import CONTEXT, Ours, prose

import snugfit

LAYOUTS = ("compact", "affine")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[LARGE, GRANITE], help="or two stored ones, as COMPACT,AFFINE")
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    options, card = parser.parse_args(), Scorecard()
    card.header("Model", "Tokens/s", *LAYOUTS)
    for given in options.models:
        names = given.split(",") if "," in given else [given] * 2
        models = [
            Ours(snugfit.load(name, bits=options.bits, layout=layout, context=CONTEXT, device="cpu"), prose(name))
            for name, layout in zip(names, LAYOUTS, strict=True)
        ]
        for kind in ("decode", "prompt"):
            compact, affine = in_turns(*(getattr(model, kind) for model in models), rounds=options.rounds)
            card.row(names[0], kind, f"{compact:.1f}", f"{affine:.1f}")
            card.target(f"{names[0]}, {kind}: compact / affine", compact / affine, least=0.97)
    card.finish()


if __name__ == "__main__":
    main()
