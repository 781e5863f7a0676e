apiVersion: v2
name: byway
description: A transparent egress gateway for Kubernetes
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [egress, ebpf, tailscale, wireguard]
