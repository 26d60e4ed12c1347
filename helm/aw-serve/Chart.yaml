apiVersion: v2
name: aw-serve
description: Answers agent requests over NATS, once each, and carries on after a crash
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
