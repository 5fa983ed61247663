# What `flink-gpu cluster start` and the Docker image set on top of Flink's own config.yaml.
# Addresses, ports and folders differ between them, and each adds its own.

jobmanager.memory.process.size: 1g
taskmanager.memory.process.size: 2g
taskmanager.numberOfTaskSlots: 2

# TaskManagers start beside the JobManager; by default they wait 10 s after finding it not yet up.
cluster.registration.error-delay: 500 ms
# Notices a dead TaskManager in seconds. The timeout for a slow one stays at its default.
heartbeat.interval: 2 s
# A job that needs more slots than there are fails after this long, in place of 5 minutes.
slot.request.timeout: 60 s

# Clients submit without it, and it would let any web page that reaches the port upload a jar.
web.submit.enable: false
