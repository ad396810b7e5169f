"""Samples images with a Stable Diffusion pipeline whose UNet and VAE are jitted, and compares them with eager's.

    python examples/diffusers_pipeline.py

It needs diffusers and transformers. The models are small and have random weights, so the images are noise. A pipeline
from `from_pretrained` takes the same two lines.
"""

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel

import jitcore

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TEXT_WIDTH = 32


def small_pipeline():
    unet = UNet2DConditionModel(
        sample_size=16,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(32, 64),
        layers_per_block=1,
        cross_attention_dim=TEXT_WIDTH,
    )
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    vae = AutoencoderKL(block_out_channels=(32, 32), **blocks)
    scheduler = DDIMScheduler(clip_sample=False, steps_offset=1)
    absent = dict.fromkeys(("text_encoder", "tokenizer", "safety_checker", "feature_extractor"))
    return StableDiffusionPipeline(vae, unet=unet, scheduler=scheduler, requires_safety_checker=False, **absent)


def sample(pipe, seed):
    torch.manual_seed(seed)
    prompt, negative = torch.randn(2, 1, 8, TEXT_WIDTH, device=DEVICE)  # in place of a text encoder's results
    return pipe(prompt_embeds=prompt, negative_prompt_embeds=negative, num_inference_steps=10, output_type="pt").images


def main():
    torch.manual_seed(0)
    pipe = small_pipeline().to(DEVICE)
    pipe.set_progress_bar_config(disable=True)
    expected = [sample(pipe, seed) for seed in range(3)]

    pipe.unet = jitcore.jit(pipe.unet, cuda_graphs=True)
    pipe.vae = jitcore.jit(pipe.vae)  # the pipeline calls `decode`, whose decoder then runs compiled

    images = [sample(pipe, seed) for seed in range(3)]
    print(f"largest difference from eager {(torch.cat(images) - torch.cat(expected)).abs().max():.5f}")
    print(jitcore.cache_info(pipe.unet))
    print(jitcore.cache_info(pipe.vae))


if __name__ == "__main__":
    main()
