"""The OpenTelemetry resource that identifies a role."""

from importlib.metadata import version

from opentelemetry.sdk.resources import SERVICE_INSTANCE_ID, SERVICE_NAME, SERVICE_VERSION, Resource


def role_resource(role: str) -> Resource:
    """The service is named after the role, unless the operator's variables name it."""
    operators = Resource.create()
    ours = {"toolcell.role": role}
    if str(operators.attributes[SERVICE_NAME]).startswith("unknown_service"):
        ours[SERVICE_NAME] = f"toolcell-{role}"
    return Resource({SERVICE_VERSION: version("toolcell")}).merge(operators).merge(Resource(ours))


def shared_resource(role: str) -> Resource:
    """For spans that any orchestrator may export. Jaeger knows a repeat only if its resource is the same."""
    attributes = role_resource(role).attributes
    return Resource({name: value for name, value in attributes.items() if name != SERVICE_INSTANCE_ID})
