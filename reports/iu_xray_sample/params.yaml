# The plan of this record, fixed before any of its scores. docs/reproduction.md has the command.
dataset: iu_xray
size: small

record:
  off_the_shelf: {experiments: [constant, hub_vlm]}

datasets:
  iu_xray:
    split_file: "R2Gen's annotation.json, with every tenth of its test studies from the first"
    max_length: 60
    min_count: 3
    labeller: rules

scoring:
  splits: [test]
  protocols: [strict, r2gen]
  metrics: [bleu, meteor, rouge_l, cider, clinical, finding_f1, false_findings, rexrank_bleu2, rexrank_bertscore]
  baseline: null
hardware: {device: cpu, threads: 1}

sizes:
  small: {trunk: {name: facebook/dinov2-small}}

experiments:
  constant: {method: constant, title: Constant report, tables: [floors], trunk: {fine_tune: false}}
  hub_vlm:
    method: hub_vlm
    title: SmolVLM-256M
    tables: [pretrained]
    model: {name: HuggingFaceTB/SmolVLM-256M-Instruct, processor: {do_image_splitting: false}}
    train: {search: {beam: 1}}
