# A cluster of your own machines. Each needs ssh, rsync and Python 3.11+ (one version on all),
# and they must reach each other on every port. Fill in `provider` and `auth`, then from the
# checkout: ray up cluster/own-machines.yaml. docs/clusters.md goes on from there.
cluster_name: protoprop

provider:
  type: local
  head_ip: 192.168.1.10
  worker_ips: [192.168.1.11, 192.168.1.12]

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519   # copied to the head, which logs in to the workers

# `ray up` makes a token if you have none, and gives it to every node.
auth_mode: token

file_mounts:
  ~/protoprop-source: .
rsync_filter: [.gitignore]
rsync_exclude: ["**/.git"]

setup_commands:
  - python3 -m venv ~/protoprop-venv
  - cd ~/protoprop-source && ~/protoprop-venv/bin/pip install -c constraints.txt '.[cluster]'
  # At the top, because many a .bashrc returns early.
  - >-
    touch ~/.bashrc && grep -q protoprop-venv ~/.bashrc ||
    printf '%s\n' 'source ~/protoprop-venv/bin/activate' "$(cat ~/.bashrc)" > ~/.bashrc

# `ray stop` ends all of this user's Ray processes on the machine.
head_start_ray_commands:
  - ray stop
  # The newer autoscaler starts one machine too few.
  - >-
    RAY_enable_autoscaler_v2=0 RAY_USAGE_STATS_REPORT_URL=disabled
    ray start --head --port=6379 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
