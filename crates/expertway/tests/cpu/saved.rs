//! Weight formats, and loading the weights that release 0.1.0 saved.

use std::{fs, path::Path};

use expertway::{Device, F8E4M3, SavedWeight, Tensor, TensorMut, Weight, WeightFormat};
use safetensors::SafeTensors;

use crate::packed::assert_refused;

const SAMPLES: [&str; 8] =
    ["fp8", "int4-symmetric", "int4-integer", "int4-float", "int4-reordered", "fp6_e3m2", "fp6_e2m3", "mxfp4"];

fn sample(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../tests/saved/{name}.safetensors"))).unwrap()
}

/// A sample in which `tensor` has `bytes` from `offset` on.
fn changed(name: &str, tensor: &str, offset: usize, bytes: &[u8]) -> Vec<u8> {
    let mut file = sample(name);
    let start = SafeTensors::deserialize(&file).unwrap().tensor(tensor).unwrap().data().as_ptr().addr();
    let start = start - file.as_ptr().addr() + offset;
    file[start..start + bytes.len()].copy_from_slice(bytes);
    file
}

#[test]
fn saved_weights_keep_their_values() {
    for name in SAMPLES {
        let file = sample(name);
        let (saved, tensors) = (SavedWeight::from_safetensors(&file, "").unwrap(), SafeTensors::deserialize(&file));
        let values = tensors.unwrap().tensor("values").unwrap();
        let want = Vec::from_iter(values.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)));
        let mut got = vec![f32::NAN; want.len()];
        let out = TensorMut::new(&mut got, values.shape()).unwrap();
        saved.weight().unwrap().dequantize(&Device::cpu(), 0, out).unwrap();
        assert_eq!((saved.shape(), saved.format().name()), (values.shape(), name.split('-').next().unwrap()));
        assert!(got == want, "{name}");
        assert_eq!(saved.format().to_string().parse::<WeightFormat>().unwrap(), saved.format());
    }
}

#[test]
fn damaged_files_are_refused() {
    let load = |file: &[u8]| SavedWeight::from_safetensors(file, "");
    let header = |field: usize, value: i64| load(&changed("int4-float", "header", 8 * field, &value.to_le_bytes()));
    assert_refused(load(&sample("fp8")[..100]), "not in the safetensors format");
    assert_refused(SavedWeight::from_safetensors(&sample("fp8"), "w."), "no int64 `w.header`");
    assert_refused(header(0, 2), "load it with a newer Expertway");
    assert_refused(header(1, -1), "has format -1");
    assert_refused(header(5, i64::MAX), "but the tensors have");
    assert_refused(header(6, -7), "`group_size` is -7");
    assert_refused(header(7, 0), "but that calls for");
    for (name, tensor) in [("fp8", "scales"), ("mxfp4", "scales"), ("int4-float", "zeros")] {
        assert_refused(load(&changed(name, tensor, 0, &[0xff; 4])), &format!("`{tensor}` is NaN at element 0"));
    }
}

#[test]
fn only_the_text_of_a_format_parses() {
    assert_eq!("".parse::<WeightFormat>().unwrap(), WeightFormat::Plain);
    for text in ["fp8", "fp8:24", "fp8:16:16", "int3:8:8", "mxfp4:8:12", "mxfp4:8:8:reordered", "fp6:8:8:uint8"] {
        assert_refused(text.parse::<WeightFormat>(), "describes no weight format");
    }
}

#[test]
fn ranges_of_fp8_inputs_get_the_scales_of_their_blocks() {
    let [experts, outputs, inputs] = [2, 200, 272];
    let data = Vec::from_iter((0..experts * outputs * inputs).map(|index| F8E4M3((index % 113) as u8)));
    for block_rows in [16, 48, 128, 256] {
        let down = usize::div_ceil(outputs, block_rows);
        let scales = Vec::from_iter((1..=experts * down * 3).map(|index| index as f32));
        let views = (Tensor::new(&data, &[experts, outputs, inputs]), Tensor::new(&scales, &[experts, down, 3]));
        let weight = Weight::fp8(views.0.unwrap(), views.1.unwrap()).block_rows(block_rows);
        let decode = |weight: Weight<'_>, first, count| {
            let mut got = vec![f32::NAN; experts * outputs * count];
            let out = TensorMut::new(&mut got, &[experts, outputs, count]).unwrap();
            weight.dequantize(&Device::cpu(), first, out).map(|()| got)
        };
        for (first, count) in [(0, inputs), (128, 144), (160, 32), (256, 16)] {
            for (index, got) in decode(weight, first, count).unwrap().into_iter().enumerate() {
                let (row, input) = (index / count, first + index % count);
                let scale = scales[(row / outputs * down + row % outputs / block_rows) * 3 + input / 128];
                assert_eq!(got, data[row * inputs + input].to_f32() * scale, "{block_rows} rows, at {row} and {input}");
            }
        }
        assert_refused(decode(weight, 64, 128), "must start on a multiple of 128");
        assert_refused(decode(weight.block_rows(outputs), 0, 16), "`block_rows` is 200");
    }
}
