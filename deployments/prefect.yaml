# The deployments of `sft deploy`, for teams that keep theirs in a prefect.yaml. Set the URLs, then:
#   prefect --no-prompt deploy --all --prefect-file deployments/prefect.yaml
name: sft-core
pull: [] # Workers have sft-core installed, and fetch no code.

deployments:
  - name: nightly
    entrypoint: sft_core.flows.prepare_flow
    work_pool: { name: cpu }
    schedules:
      - { cron: "0 2 * * *", timezone: UTC }
    concurrency_limit: { limit: 1, collision_strategy: CANCEL_NEW }
    parameters:
      recipe:
        sources:
          - path: s3://my-bucket/raw/chat/*.jsonl
        out: &dataset s3://my-bucket/datasets/chat
        tokenizer: &model HuggingFaceTB/SmolLM2-135M-Instruct

  - name: nightly
    entrypoint: sft_core.flows.train_flow
    work_pool: { name: gpu }
    parameters:
      dataset: *dataset
      folder_per_version: true # With it, each model is judged, and current.json in out names the one to serve.
      training:
        model: *model
        out: s3://my-bucket/models/chat
    triggers:
      - type: event
        expect: [sft.dataset.published]
        match: { prefect.resource.name: *dataset }
        parameters: { version: "{{ event.payload.version }}" }
