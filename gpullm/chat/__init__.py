"""Conversations: from messages to a prompt, and from what the model says to an answer, its reasoning and its calls."""

from gpullm.chat.chat import Chat
from gpullm.chat.parts import ToolCall
from gpullm.chat.reply import Replies, Reply
from gpullm.chat.template import ChatTemplate, stored_templates

__all__ = ["Chat", "ChatTemplate", "Replies", "Reply", "ToolCall", "stored_templates"]
