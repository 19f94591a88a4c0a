"""The HTTP API and the browser console: one ASGI app over `Sessions`. It needs the extra `web`.

`_app` puts it together. A request passes `_guard`, and `_endpoints` hands it to a function in `_reading`
or `_steering`, whose JSON `_shapes` describes. The page is in `static/`; its `main.js` is the place to start.
"""

try:
    from ._app import App
    from ._fleet import Fleet, Source
    from ._guard import Guard, User
    from ._server import listen, open_server
except ModuleNotFoundError as error:
    raise ImportError(f"the console needs the extra `web`: pip install 'creche[web]' ({error})") from None

__all__ = ["App", "Fleet", "Guard", "Source", "User", "listen", "open_server"]
