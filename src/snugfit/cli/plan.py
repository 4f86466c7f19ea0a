"""`snugfit plan`."""

import snugfit
from snugfit.cli import options, terminal
from snugfit.cli.startup import import_library
from snugfit.cli.summary import describe
from snugfit.spec.errors import DoesNotFitError


def plan(keywords: options.Keywords, json: bool) -> None:
    """Show how a model would fit. Downloads no weights."""
    import_library()
    model, made = keywords["model"], snugfit.plan(**keywords)
    if json:
        terminal.show_json(made.to_dict())
    else:
        terminal.show(*describe(model, made))
    if not made.fits:
        raise DoesNotFitError(made.refusal(model))
