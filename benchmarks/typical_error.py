"""The KL divergence at each width that `plan --compare` calls typical: TYPICAL_KL in spec/outlook.py."""

import argparse

from harness import MEDIUM, Scorecard

import snugfit
from snugfit.spec.outlook import TYPICAL_KL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="WikiText-2's test set")
    text, card = parser.parse_args().text, Scorecard()
    card.header("Bits", "KL", "Stated")
    for bits, stated in TYPICAL_KL.items():
        options = {"bits": bits, "context": 512, "max_tokens": 2048, "device": "cpu", "dtype": "float32"}
        found = snugfit.evaluate(MEDIUM, text, reference=MEDIUM, **options).kl
        card.row(bits, f"{found:.3g}", stated)
        card.target(f"{bits} bits, stated / measured", stated / found, least=0.8, most=1.25)
    card.finish()


if __name__ == "__main__":
    main()
