"""Randomly initialised models of Hugging Face's real classes, so nothing is downloaded."""

import transformers as hf

_VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
_SIZED = _VIT | {"intermediate_size": 32, "image_size": 32}
CONFIGS = {
    "vit": hf.ViTConfig(**_SIZED),
    "dinov2": hf.Dinov2Config(**_VIT, mlp_ratio=1, image_size=32),
    "swin": hf.SwinConfig(
        image_size=16, patch_size=8, embed_dim=32, depths=[1], num_heads=[2], window_size=2
    ),
    "convnext": hf.ConvNextConfig(
        patch_size=8, num_stages=1, hidden_sizes=[32], depths=[1], layer_scale_init_value=1.0
    ),
}
MORE_CONFIGS = {
    "resnet": hf.ResNetConfig(embedding_size=8, hidden_sizes=[32], depths=[1], layer_type="basic"),
    "deit": hf.DeiTConfig(**_SIZED, architectures=["DeiTForImageClassificationWithTeacher"]),
    "clip": hf.CLIPConfig(vision_config=_SIZED),
    "mobilevit": hf.MobileViTConfig(
        hidden_sizes=[8] * 3,
        neck_hidden_sizes=[8] * 6 + [4],
        num_attention_heads=2,
        initializer_range=0.2,
    ),
}


def write_tiny_model(kind, folder):
    config, size = (CONFIGS | MORE_CONFIGS)[kind], {"height": 32, "width": 32}
    hf.AutoModelForImageClassification.from_config(config).save_pretrained(folder)
    processor = hf.ViTImageProcessor(image_mean=[0.2] * 3, image_std=[0.4] * 3, size=size)
    if kind == "mobilevit":  # it swaps red and blue
        processor = hf.MobileViTImageProcessor(size={"shortest_edge": 32}, crop_size=size)
    processor.save_pretrained(folder)
    return folder
