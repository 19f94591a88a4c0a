"""An MCP server on stdio that does what the SDK's would not. Its one argument is its protocol version."""

import json
import os
import sys
import time

VERSION = sys.argv[1]
NEXT_CURSORS = {None: "", "": "last", "last": "last"}
NAMES = {None: "answer", "": "pid", "last": "hang"}
MODERN = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}


def reply_to(method, params):
    if method == "server/discover" and VERSION >= "2026":
        return {"result": {"supportedVersions": [VERSION], "capabilities": {"tools": {}}}}
    if method == "initialize":
        info = {"name": "by hand", "version": "1"}
        return {"result": {"protocolVersion": VERSION, "capabilities": {"tools": {}}, "serverInfo": info}}
    if method == "tools/list":
        cursor = params.get("cursor")
        tools = [{"name": NAMES[cursor], "inputSchema": {"type": "object"}}]
        return {"result": {"tools": tools, "nextCursor": NEXT_CURSORS[cursor]}}
    if method != "tools/call":
        return {"error": {"code": -32601, "message": "Method not found"}}
    if params["name"] == "hang":
        time.sleep(100)
    if params["name"] == "pid":
        return {"result": {"content": [{"type": "text", "text": str(os.getpid())}]}}
    return params["arguments"]


for line in sys.stdin:
    request = json.loads(line)
    if "id" in request and (reply := reply_to(request["method"], request.get("params") or {})):
        if "result" in reply and VERSION >= "2026":
            reply["result"] |= MODERN
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
