"""Carrying bytes to a server and back, with the right credentials. Nothing here knows what they mean."""

from ._client import Client, Signer
from ._connections import Connections
from ._credentials import Credential, Grant, KeyFunction, function_credential, key_grant
from ._http import Headers, Response, Route, Target, Unkept
from ._proxies import basic_auth

__all__ = [
    "Client",
    "Connections",
    "Credential",
    "Grant",
    "Headers",
    "KeyFunction",
    "Response",
    "Route",
    "Signer",
    "Target",
    "Unkept",
    "basic_auth",
    "function_credential",
    "key_grant",
]
