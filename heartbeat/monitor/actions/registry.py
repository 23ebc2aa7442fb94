"""Every kind of action. A new one is a module beside this one, and a line here."""

from heartbeat.monitor.actions import alertmanager, base, command, shutdown, webhook

ACTIONS: tuple[type[base.Action], ...] = (
    shutdown.ShutdownRule,
    command.CommandRule,
    webhook.WebhookRule,
    alertmanager.AlertmanagerRule,
)
