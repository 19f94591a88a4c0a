"""The agent that `make demo` runs: a tiny model on your own CPU, with a calculator.

To use a hosted model, set its key and change "local" to a string such as "anthropic:claude-sonnet-5-5".
"""

from creche.agents import Agent
from creche.agents.toolbox import calculator

agent = Agent("local", instructions="Use the calculator, then give the answer.", tools=[calculator])
