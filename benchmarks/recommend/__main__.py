"""Wide-and-deep recommenders: quality on Adult and MovieLens, and speed beside eager torch and pandas.

    python -m benchmarks.recommend [quality retrieval training layer loading exchange] [--device cuda]
    [--quick]

`quality` and `retrieval` need adult and ml-latest-small under FLINK_GPU_DATA. The other data is generated.
"""

import importlib

from benchmarks import figures

NAMES = ("quality", "retrieval", "training", "layer", "loading", "exchange")


def main() -> None:
    parser = figures.parser(__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(NAMES)}; unset, all")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"there is no benchmark {unknown.pop()!r}")
    with figures.Report("recommend", options) as report:
        for name in options.names or NAMES:
            importlib.import_module(f"benchmarks.recommend.{name}").run(report, options.device, options.quick)


if __name__ == "__main__":
    main()
