"""Which Flink the tests run on. `make test-flink-2.2` takes the older one."""

from pyflink.version import __version__ as FLINK_VERSION

IS_FLINK_2_2 = FLINK_VERSION.startswith("2.2.")
