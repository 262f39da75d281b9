from toolcell_proto.settings import Settings

DEFAULT_JAEGER_URL = "http://localhost:16686"


def trace_url(settings: Settings, trace_id: str) -> str:
    return f"{(settings.jaeger_url or DEFAULT_JAEGER_URL).removesuffix('/')}/trace/{trace_id}"
