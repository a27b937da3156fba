"""One model behind the HTTP APIs of OpenAI, Ollama and llama-server. It needs the `server` extra."""

from gpullm.server.access import Access
from gpullm.server.app import listen, web_server
from gpullm.server.service import Service

__all__ = ["Access", "Service", "listen", "web_server"]
