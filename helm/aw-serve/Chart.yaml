apiVersion: v2
name: aw-serve
description: Answers agent requests over NATS, once each, and carries on after a crash
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
