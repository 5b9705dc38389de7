from twisted.application.service import ServiceMaker

permafrost = ServiceMaker(
    "Permafrost",
    "permafrost.tap",
    "A proxy that keeps coding agents' prompts stable, so that the provider's cache hits.",
    "permafrost",
)
