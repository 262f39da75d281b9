"""A published MCP server, unmodified, in a sandbox with no network. Needs no key."""

from toolcell import Agent, Client, ScriptedModel

NOON = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
model = ScriptedModel(("convert_time", NOON), "Tokyo is at {{result.time_difference}}.")

with Client() as client:
    tools = client.load_mcp("mcp-server-time --local-timezone UTC", dependencies=["mcp-server-time"])
    job = client.submit(Agent(model, tools=[tools]), "How far ahead of UTC is Tokyo?")
    print(job.result().text)
