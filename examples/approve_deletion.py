"""A destructive tool waits for a person. It works on the job's copy of a file. Needs GOOGLE_API_KEY."""

from pathlib import Path

from toolcell import Agent, Permissions, tool


@tool(permissions=Permissions(filesystem=True, destructive=True))
def delete_file(path: str) -> str:
    """Delete a file from the workspace."""
    Path(path).unlink()
    return f"Deleted {path}."


def ask(request) -> bool:
    return input(f"Run {request.name} with {request.arguments}? [y/N] ").strip().lower() == "y"


if __name__ == "__main__":
    agent = Agent("google:gemini-3.8-flash", tools=[delete_file], on_approval=ask)
    run = agent.stream("Delete draft.txt.", files={"draft.txt": b"A first try."})
    result = run.result()
    print(result.error or result.text)
    print("Files left:", len(run.job.files.list()))
