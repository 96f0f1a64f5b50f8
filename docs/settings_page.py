"""Writes settings.md from the declarations of the settings. Run `python docs/settings_page.py` after changing one."""

from pathlib import Path

import rollick
from rollick import catalogue
from rollick.experiments.config.values import spelt

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = """\
# Settings

A setting can be given in three ways: as a keyword, as in `PPO("MlpPolicy", env, n_steps=128)`; as an option of
[`rollick train`](cli.md), as in `--n-steps 128`; or as a key of a [settings file](settings-files.md).

A setting that Stable-Baselines3 (SB3) also has keeps its name, default and meaning. A setting that is marked with * can
be changed after the model is made, as in `model.gamma = 0.9`. Where defaults differ, the usual one comes first, and
then those of the algorithms that are named. A *row* is one stored step of one agent.

`python docs/settings_page.py` writes this page from the source.
"""


def takers(algorithms):
    return "every algorithm" if len(algorithms) == len(catalogue.ALGORITHMS) else ", ".join(algorithms)


def defaults(fields):
    """The most common default, and then the exceptions."""
    owners = {}
    for algorithm, field in fields.items():
        value = field.default_factory()
        owners.setdefault(spelt(value) if isinstance(value, type) else repr(value), []).append(algorithm)
    usual, *others = sorted(owners, key=lambda text: -len(owners[text]))
    return "; ".join([f"`{usual}`", *(f"{', '.join(owners[text])} `{text}`" for text in others)])


def tables(classes, heading):
    """One for each set of algorithms that have settings in common."""
    declared, sections = {}, {}
    for algorithm, kind in classes.items():
        for name, field in kind.fields().items():
            declared.setdefault((name, field.metadata["help"], field.metadata["live"]), {})[algorithm] = field
    for (name, meaning, live), fields in declared.items():
        cells = (f"`{name}`{'*' * live}", defaults(fields), meaning.replace("|", r"\|"))
        sections.setdefault(tuple(fields), []).append(f"| {' | '.join(cells)} |\n")
    for algorithms in sorted(
        sections, key=lambda names: (len(names) < len(classes), [*classes].index(names[0]), -len(names))
    ):
        head = f"\n## {heading} {takers(algorithms)}\n\n| Setting | Default | Meaning |\n| --- | --- | --- |\n"
        yield head + "".join(sections[algorithms])


def refusals(classes):
    found = {}
    for algorithm, kind in classes.items():
        for name, reason in kind.refused.items():
            if name in kind.harmless:
                reason += ", so this is only a warning"
            found.setdefault((name, reason), []).append(algorithm)
    rows = "".join(f"| `{name}` | {takers(owners)} | {reason} |\n" for (name, reason), owners in found.items())
    introduction = (
        "Giving one of these is an error, for the reason shown. "
        "A value that asks for nothing, such as `rollout_buffer_class=None`, is accepted."
    )
    return f"\n## Names that are refused\n\n{introduction}\n\n| Name | By | Why |\n| --- | --- | --- |\n{rows}"


def page():
    algorithms = {name: getattr(rollick, name) for name in catalogue.ALGORITHMS}
    own = {name: kind.settings_class for name, kind in algorithms.items()}
    policies = {name: kind.policy_base.settings_class for name, kind in algorithms.items()}
    return "".join([INTRODUCTION, *tables(own, "Settings of"), *tables(policies, "`policy_kwargs` of"), refusals(own)])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
