"""Models that Azure, Amazon Bedrock and Google Vertex serve, in the protocols of their makers.

A cloud changes a model's address and how a request is authorised, and little else. The clouds' libraries are
extras, and are loaded only when there is no key to use instead.
"""

from .._service import Service, Settings
from ._azure import azure_service
from ._bedrock import bedrock_service
from ._vertex import vertex_service

__all__ = ["cloud_service"]


def cloud_service(prefix: str, model: str, settings: Settings) -> Service:
    """Raises `ConfigError` if a setting or an extra is missing."""
    if prefix == "bedrock":
        return bedrock_service(model, settings)
    if prefix == "vertex":
        return vertex_service(model, settings)
    return azure_service(prefix, model, settings)
