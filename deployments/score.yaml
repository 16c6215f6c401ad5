# Stores a teacher's scores of each new version, on the GPU pool. Set the URL and the model, then:
#   prefect --no-prompt deploy --all --prefect-file deployments/score.yaml
name: sft-core
pull: [] # Workers have sft-core installed, and fetch no code.

deployments:
  - name: teacher
    entrypoint: sft_core.flows.score_flow
    work_pool: { name: gpu }
    parameters:
      dataset: &dataset s3://my-bucket/datasets/chat
      model: HuggingFaceTB/SmolLM2-360M-Instruct
      top_k: 16
    triggers:
      - type: event
        expect: [sft.dataset.published]
        match: { prefect.resource.name: *dataset }
        parameters: { version: "{{ event.payload.version }}" }
