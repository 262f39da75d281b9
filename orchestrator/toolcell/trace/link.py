DEFAULT_JAEGER_URL = "http://localhost:16686"  # Beside the port to which roles export by default.


def trace_url(jaeger_url: str | None, trace_id: str) -> str:
    return f"{(jaeger_url or DEFAULT_JAEGER_URL).removesuffix('/')}/trace/{trace_id}"
