# Alerts show at http://127.0.0.1:9093. ../alertmanager/ has receivers for Slack and PagerDuty.
route:
  receiver: nobody
  group_by: [alertname, group, worker]
  group_wait: 5s

receivers:
  - name: nobody
