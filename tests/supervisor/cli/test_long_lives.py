"""Reviews and compaction from an agent file, and a session that is exported and played again."""

import json
import runpy

from creche.agents import Agent, Attachment, Message
from creche.agents.testing import ReplayModel
from creche.supervisor import Pool

SHOP = '''
from creche.supervisor import Allow, Rewrite

prices = {"nail": 4}

def price(item: str) -> int:
    """Look up a price."""
    return prices[item]

def redact(review):
    return Rewrite(review.text.replace("4111", "****")) if "4111" in review.text else Allow()
'''


def test_an_exported_session_plays_again_with_no_server(creche, model):
    creche.write("shop.py", SHOP)
    creche.write("agent.toml", 'model = "openai-chat:m"\ninstructions = "Sell."\ntools = "shop.py:price"')
    (creche.folder / "nail.png").write_bytes(b"\x89PNG\r\n\x1a\n\xff")
    replies = iter([[("price", {"item": "nail"})], "", "It costs 4 €.", "Goodbye."])
    model.reply = lambda request: next(replies)
    creche("run", "agent.toml", "What does this cost?", "--attach", "nail.png", "--session", "sale")
    creche("run", "agent.toml", "Thanks.", "--session", "sale")
    creche.write("sale.json", creche("export", "sale").stdout)

    shop = runpy.run_path(str(creche.folder / "shop.py"))
    agent = Agent(ReplayModel(creche.folder / "sale.json"), tools=[shop["price"]])
    photo = Attachment.from_path(creche.folder / "nail.png")
    asking = [Message("user", "What does this cost?", attachments=[photo])]
    with Pool() as pool:
        session = pool.create(agent)
        assert [session.run(said).output for said in (asking, "Thanks.")] == ["It costs 4 €.", "Goodbye."]
        shop["prices"]["nail"] = 5
        assert "conversation[2] differs" in str(pool.run(agent, asking).error)
    assert len(model.requests) == 4


def test_an_agent_file_names_a_review_and_a_terminal_shows_only_what_passed(creche, model):
    creche.write("shop.py", SHOP)
    creche.write("agent.toml", 'model = "openai-chat:m"\nreview = "shop.py:redact"')
    model.reply = lambda request: "Card 4111 is on file."
    shown = creche.on_terminal("run", "agent.toml", "My card is 4111.")
    assert shown.count("Card **** is on file.") == 1
    assert "4111" not in shown + json.dumps(model.requests)


def test_an_agent_file_asks_for_compaction(creche, model):
    creche.write(
        "agent.toml", 'model = "openai-chat:m"\n[compact]\nmodel = "openai-chat:small"\nat_tokens = 200'
    )
    model.reply = lambda request: "In short." if request["model"] == "small" else "On and on. " * 100
    for said in ("One.", "Two."):
        creche("run", "agent.toml", said, "--session", "chat")
    assert [request["model"] for request in model.requests] == ["m", "small", "m"]
    assert "In short." in json.dumps(model.requests[-1])
    assert "In short." in creche("export", "chat").stdout
    assert creche("show", "chat").stdout.count("On and on.") >= 100


def test_a_mistake_in_either_is_named(creche):
    creche.write("shop.py", SHOP)
    for line, complaint in {
        'review = "shop.py:prices"': "must be a review hook, not dict",
        "compact = 8000": "compact has the wrong type",
        "compact = { at_token = 8000 }": "did you mean 'at_tokens'?",
        "at_tokens = 8000": "move it under [compact]",
    }.items():
        creche.write("agent.toml", f'model = "openai-chat:m"\n{line}')
        assert complaint in creche("run", "agent.toml", "Hi", status=2).stderr
