import click

from muonbench.cli.declared import Command

_KINDS = ("optimizers", "objectives", "adversaries", "archs", "attacks", "certifiers", "threats", "datasets", "recipes")
_USERS_DATA = {"FOLDER": "A folder of class folders", "FILE.csv": "File names and labels", "FILE.npz": "Arrays x and y"}


def _entries(kind: str) -> dict[str, str]:
    from muonbench import plugins
    from muonbench.formats.recipe import recipe_summaries

    if kind == "recipes":
        return recipe_summaries()
    if kind == "datasets":
        from muonbench.data.catalog import DATASETS

        return {name: each.summary for name, each in DATASETS.items()} | _USERS_DATA
    if kind == "threats":
        return plugins.NORMS.summaries() | plugins.THREATS.summaries()
    registry = plugins.ARCHITECTURES if kind == "archs" else getattr(plugins, kind.upper())
    more = {
        "optimizers": {"torch:NAME": "Any of torch.optim.", "timm:NAME": "Any of timm.optim."},
        "attacks": {"transfer": "Both transfer attacks."},
    }
    return registry.summaries() | more.get(kind, {})


@click.command("list", cls=Command, example="list optimizers")
@click.argument("kind", required=False, type=click.Choice(_KINDS, case_sensitive=False))
def command(kind: str | None) -> None:
    """List the names that the other commands take."""
    for each in [kind] if kind else _KINDS:
        entries = _entries(each)
        width = max(map(len, entries))
        click.echo("\n".join([f"{each}:", *(f"  {name:<{width}}  {text}".rstrip() for name, text in entries.items())]))
