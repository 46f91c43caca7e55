"""An ONNX file as a model: onnxruntime gives its answers, and a converted twin its gradients."""
