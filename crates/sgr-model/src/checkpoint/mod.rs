//! Reads a model's tensors by name, from safetensors files or from a seeded generator.

pub(crate) mod config;
pub(crate) mod host_tensor;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Component, Path, PathBuf};

use half::bf16;
use memmap2::{Mmap, MmapMut, MmapOptions};
use rayon::prelude::*;
use safetensors::tensor::TensorInfo;
use safetensors::{Dtype, SafeTensors};

use self::config::read_json;
use self::host_tensor::{DType, HostTensor};
use crate::LoadError;
use crate::compute::random::splitmix64;

/// Where a model's weights come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Weights {
    /// One file, or every shard.
    Safetensors(Vec<PathBuf>),
    /// Seeded random values, the same on every device.
    Dummy,
}

/// The shards that a `model.safetensors.index.json` lists, sorted, each once.
pub fn list_weight_files(index_json: &Path) -> Result<Vec<String>, LoadError> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let names: BTreeSet<String> = read_json::<Index>(index_json)?.weight_map.into_values().collect();
    let is_inside_directory =
        |name: &str| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    match names.iter().find(|name| !is_inside_directory(name)) {
        Some(name) => Err(LoadError::ShardOutsideDirectory { index: index_json.into(), name: name.clone() }),
        None => Ok(names.into_iter().collect()),
    }
}

pub(crate) enum Checkpoint {
    Files {
        files: Vec<(PathBuf, File)>,
        remaining_tensors: BTreeMap<String, TensorEntry>,
    },
    Dummy,
    /// Random too, but with uneven norms, large biases and sharp attention, which expose kernel errors.
    RandomForChecks,
}

pub(crate) struct TensorEntry {
    file_index: usize,
    offset: usize,
    len: usize,
    dtype: DType,
    shape: Vec<usize>,
}

impl Checkpoint {
    pub fn from_weights(weights: &Weights) -> Result<Self, LoadError> {
        let Weights::Safetensors(paths) = weights else { return Ok(Self::Dummy) };
        let (mut files, mut remaining_tensors) = (Vec::new(), BTreeMap::new());
        for path in paths {
            let file = File::open(path).map_err(|cause| LoadError::Read { path: path.clone(), cause })?;
            let (header_len, header) =
                SafeTensors::read_metadata(&map_file(path, &file, &MmapOptions::new())?)
                    .map_err(|cause| LoadError::Safetensors { path: path.clone(), cause })?;
            // Older Llama checkpoints saved the rotary frequencies, which are derived from the config.
            for (name, info) in BTreeMap::from_iter(header.tensors()) {
                if name.ends_with(".rotary_emb.inv_freq") {
                    continue;
                }
                let entry = TensorEntry::new(&name, info, files.len(), size_of::<u64>() + header_len)?;
                if remaining_tensors.insert(name.clone(), entry).is_some() {
                    return Err(LoadError::DuplicateTensor(name));
                }
            }
            files.push((path.clone(), file));
        }
        Ok(Self::Files { files, remaining_tensors })
    }

    /// The narrowest type that holds every matrix exactly, or `None` for generated weights.
    pub fn get_matrix_dtype(&self) -> Option<DType> {
        let Self::Files { remaining_tensors, .. } = self else { return None };
        let matrices = remaining_tensors.values().filter(|entry| entry.shape.len() > 1);
        matrices.map(|entry| entry.dtype).reduce(|a, b| if a == b { a } else { DType::F32 })
    }

    pub fn contains_tensor(&self, name: &str) -> bool {
        matches!(self, Self::Files { remaining_tensors, .. } if remaining_tensors.contains_key(name))
    }

    pub fn take_tensor(&mut self, name: &str, shape: &[usize]) -> Result<HostTensor, LoadError> {
        let column_count = shape[shape.len() - 1];
        let Self::Files { files, remaining_tensors } = self else {
            let (center, bound) = match (self, shape, name.ends_with("norm.weight")) {
                // As transformers initializes a model: norms are one, and the rest has a standard deviation of 0.02.
                (Self::Dummy, _, true) => (1.0, 0.0),
                (Self::Dummy, _, false) => (0.0, 0.02 * 1.732),
                (_, [_], is_norm) => (f32::from(is_norm), 0.5),
                _ => (0.0, 2.5 / (column_count as f32).sqrt()),
            };
            return Ok(HostTensor {
                dtype: DType::Bf16,
                column_count,
                bytes: generate_uniform_values(name, shape, center, bound)?,
            });
        };
        let entry = remaining_tensors.remove(name).ok_or_else(|| LoadError::MissingTensor(name.into()))?;
        if entry.shape != shape {
            return Err(LoadError::TensorShape {
                name: name.into(),
                actual: entry.shape,
                expected: shape.into(),
            });
        }
        let (path, file) = &files[entry.file_index];
        let bytes =
            map_file(path, file, MmapOptions::new().offset(entry.offset as u64).len(entry.len).populate())?;
        Ok(HostTensor { dtype: entry.dtype, column_count, bytes })
    }

    /// Rejects unused tensors, since ignoring them would run a different model.
    pub fn check_no_tensors_remain(self) -> Result<(), LoadError> {
        let Self::Files { remaining_tensors, .. } = self else { return Ok(()) };
        remaining_tensors.into_keys().next().map_or(Ok(()), |name| Err(LoadError::UnexpectedTensor(name)))
    }
}

impl TensorEntry {
    fn new(name: &str, info: &TensorInfo, file_index: usize, data_start: usize) -> Result<Self, LoadError> {
        let dtype = match info.dtype {
            Dtype::BF16 => DType::Bf16,
            Dtype::F16 => DType::F16,
            Dtype::F32 => DType::F32,
            actual => return Err(LoadError::TensorType { name: name.into(), actual }),
        };
        let (start, end) = info.data_offsets;
        Ok(Self {
            file_index,
            offset: data_start + start,
            len: end - start,
            dtype,
            shape: info.shape.clone(),
        })
    }
}

fn map_file(path: &Path, file: &File, options: &MmapOptions) -> Result<Mmap, LoadError> {
    // SAFETY: sound unless the file is changed meanwhile. Mappings are dropped as soon as they are copied,
    // and the hub's cache never rewrites a file.
    unsafe { options.map(file) }.map_err(|cause| LoadError::Read { path: path.into(), cause })
}

fn generate_uniform_values(name: &str, shape: &[usize], center: f32, bound: f32) -> Result<Mmap, LoadError> {
    let step = bound / 32768.0;
    let seed = name.bytes().fold(0, |seed, byte| splitmix64(seed, byte.into()));
    let bytes = shape.iter().fold(size_of::<bf16>(), |bytes, &size| bytes.saturating_mul(size));
    let to_load_error = |cause| LoadError::Allocation { bytes, cause };
    let mut values = MmapMut::map_anon(bytes).map_err(to_load_error)?;
    let groups = values.as_chunks_mut::<2>().0.par_chunks_mut(4).enumerate().with_min_len(1 << 16);
    groups.for_each(|(index, group)| {
        let random: [i16; 4] = bytemuck::cast(splitmix64(seed, index as u64));
        for (value, random) in group.iter_mut().zip(random) {
            let [_, _, high @ ..] = (center + step * f32::from(random)).to_le_bytes();
            *value = high;
        }
    });
    values.make_read_only().map_err(to_load_error)
}
