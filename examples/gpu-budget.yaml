apiVersion: phasetune.io/v1alpha1
kind: GPUBudget
metadata: {name: h100}
spec:
  gpus: 32
  mode: Recommend # Apply enforces the split
  groups:
    - name: customers
      priority: 100
      minGpus: 8
      slos: [{namespace: prod, name: chat}]
    - name: internal
      minGpus: 2
      slos: [{namespace: prod}, {namespace: research}] # every other SLO in these
