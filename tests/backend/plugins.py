"""Plugins that are built from values."""

from types import ModuleType

from scopefuse import hookimpl


def create_plugin(name="vendor", **answers):
    """Return a plugin whose hook `scopefuse_KEY` returns `answers[KEY]`."""

    def create_hook(answer):
        return hookimpl(lambda: answer)

    module = ModuleType(name)
    vars(module).update({f"scopefuse_{hook}": create_hook(answer) for hook, answer in answers.items()})
    return module
