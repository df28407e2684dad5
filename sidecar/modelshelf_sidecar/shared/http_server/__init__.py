"""What the sidecar and the gateway do alike as HTTP servers. It imports aiohttp."""
