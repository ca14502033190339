"""Arrow and DuckDB load pandas wherever it is installed. It is of no use here, and slow to load."""

import sys

_USE_PANDAS = frozenset({"datasets", "transformers", "ray"})


class WithoutPandas:
    """For `sys.meta_path`."""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas" and _USE_PANDAS.isdisjoint(sys.modules):
            raise ModuleNotFoundError(name=name)
