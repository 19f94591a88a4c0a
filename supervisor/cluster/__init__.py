"""Many machines: Temporal hands sessions to workers, and PostgreSQL holds their records."""

from importlib.util import find_spec

from ...agents import ConfigError

if find_spec("temporalio") is None:
    raise ConfigError("a cluster needs temporalio and psycopg: pip install 'creche[cluster]'")

from .._errors import ClusterError
from ._client import Cluster, ClusterSession, open_cluster
from ._temporal import check_url as check_url
from ._worker import open_worker

__all__ = ["Cluster", "ClusterError", "ClusterSession", "open_cluster", "open_worker"]
