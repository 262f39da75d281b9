"""Your own loop with the OpenAI SDK, and toolcell only for the sandboxes. Needs OPENAI_API_KEY."""

from pathlib import Path

from openai import OpenAI

from toolcell import Client

with Client() as client, OpenAI() as openai:
    tools = client.load(Path(__file__).with_name("weather.py"))
    messages = [{"role": "user", "content": "How warm is Oslo? And Cairo, in Fahrenheit?"}]
    for _ in range(8):
        completion = openai.chat.completions.create(
            model="gpt-6.2-sol", messages=messages, tools=tools.schemas("openai")
        )
        reply = completion.choices[0].message
        if not reply.tool_calls:
            print(reply.content)
            break
        messages.append(reply)
        for call in reply.tool_calls:
            result = tools.call(call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result.for_model()})
