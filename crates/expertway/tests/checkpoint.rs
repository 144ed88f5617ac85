//! A stored layer, read through the public interface and by ranges of experts.

use std::{fs, path::Path};

use expertway::{
    DType, Error, HubOptions, Part, Result, StoredLayer, TensorMut, bf16, internal::checkpoint::read_part,
};
use serde_json::{Value, json};

/// A gpt-oss layer of 3 experts, with H and I of 8, in which each element holds its own place in its tensor.
fn write_layer(folder: &Path) {
    let config = json!({"model_type": "gpt_oss", "hidden_size": 8, "intermediate_size": 8,
        "num_local_experts": 3, "num_experts_per_tok": 2});
    write(
        folder,
        &config,
        &[
            ("router.weight", &[3, 8][..]),
            ("router.bias", &[3]),
            ("experts.gate_up_proj", &[3, 8, 16]),
            ("experts.gate_up_proj_bias", &[3, 16]),
            ("experts.down_proj", &[3, 8, 8]),
            ("experts.down_proj_bias", &[3, 8]),
        ],
    );
}

fn write(folder: &Path, config: &Value, tensors: &[(&str, &[usize])]) {
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    let (mut header, mut data) = (json!({}), Vec::new());
    for (name, shape) in tensors {
        let start = data.len();
        data.extend((0..shape.iter().product()).flat_map(|place: usize| (place as f32).to_le_bytes()));
        header[format!("model.layers.0.mlp.{name}")] =
            json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]});
    }
    let header = header.to_string().into_bytes();
    fs::write(folder.join("model.safetensors"), [header.len().to_le_bytes().to_vec(), header, data].concat()).unwrap();
}

#[test]
fn parts_come_out_in_one_layout_whole_or_by_expert() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    write_layer(folder.path());
    let layer = StoredLayer::open(folder.path(), 0)?;
    assert_eq!((layer.dtype(), layer.config().top_k), (DType::F32, 2));
    assert_eq!(layer.shape(Part::GateUp), Some(&[3, 16, 8][..]));

    // Gate 1 of expert 2 is stored as output 2, and up 1 as output 3.
    let gate_up = layer.read::<f32>(Part::GateUp)?;
    let input_5 = |row: usize| gate_up[(2 * 16 + row) * 8 + 5];
    assert_eq!([input_5(1), input_5(8 + 1)], [2, 3].map(|output| ((2 * 8 + 5) * 16 + output) as f32));
    assert_eq!(layer.read::<bf16>(Part::GateUpBias)?[7..9], [14.0, 1.0].map(bf16::from_f32));

    for part in [Part::GateUp, Part::DownBias] {
        let (whole, mut shape) = (layer.read::<f32>(part)?, layer.shape(part).unwrap().to_vec());
        shape[0] = 1;
        let mut one = vec![0f32; whole.len() / 3];
        read_part(&layer, part, 1, TensorMut::new(&mut one, &shape)?, &mut || true)?;
        assert_eq!(one, whole[one.len()..2 * one.len()]);
        assert!(read_part(&layer, part, 3, TensorMut::new(&mut one, &shape)?, &mut || true).is_err());
    }
    assert!(matches!(layer.read::<f32>(Part::SharedDown), Err(Error::Value(_))));
    assert!(matches!(layer.read::<i32>(Part::Down), Err(Error::Type(_))));

    fs::write(folder.path().join("model.safetensors"), "").unwrap();
    assert!(layer.read::<f32>(Part::Down).unwrap_err().to_string().contains("cut short"));
    Ok(())
}

#[test]
fn a_layer_opens_only_for_a_caller_that_names_each_of_its_extra_steps() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({"model_type": "ernie4_5_moe", "hidden_size": 8, "moe_intermediate_size": 8,
        "moe_num_experts": 3, "moe_k": 2});
    let tensors: [(&str, &[usize]); 4] = [
        ("gate.weight", &[3, 8]),
        ("moe_statics.e_score_correction_bias", &[1, 3]),
        ("experts.gate_up_proj", &[3, 16, 8]),
        ("experts.down_proj", &[3, 8, 8]),
    ];
    write(folder.path(), &config, &tensors);
    let open = |steps| StoredLayer::open_with_steps(folder.path(), 0, &HubOptions::new(), steps);
    let refusal = |opened: Result<StoredLayer>| opened.err().unwrap().to_string();
    assert!(refusal(StoredLayer::open(folder.path(), 0)).contains("has `float32_router`, `sum_floor`, which"));
    assert!(refusal(open(&["sum_floor"])).contains("has `float32_router`, which"));
    assert_eq!(open(&["sum_floor", "shared_gate", "float32_router"])?.extra_steps(), ["float32_router", "sum_floor"]);
    Ok(())
}
