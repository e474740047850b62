//! A flat, immutable trie of byte strings.

use crate::byte_set::ByteSet;

/// Above this many children, a node finds them by rank instead of by scanning.
const MAX_SCANNED_CHILDREN: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TrieNode(u32);

impl TrieNode {
    pub const ROOT: Self = Self(0);

    pub fn is_root(self) -> bool {
        self == Self::ROOT
    }

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Default)]
struct Node {
    /// Children are contiguous, sorted by byte.
    first_child: u32,
    /// Values are sorted by key, so a subtree's values are one range that starts with the node's own.
    start: u32,
    own_end: u32,
    end: u32,
    /// An index into `child_bytes`, if the node has more than `MAX_SCANNED_CHILDREN` children.
    child_bytes_index: u32,
    child_count: u16,
    byte: u8,
    depth: u8,
}

pub struct Trie<T> {
    nodes: Vec<Node>,
    child_bytes: Vec<ByteSet>,
    values: Vec<T>,
}

impl<T> Trie<T> {
    pub const MAX_KEY_LENGTH: usize = u8::MAX as usize;

    pub fn new(mut entries: Vec<(&[u8], T)>) -> Self {
        entries.sort_unstable_by_key(|&(key, _)| key);
        let (keys, values): (Vec<&[u8]>, Vec<T>) = entries.into_iter().unzip();
        let root = Node { end: keys.len() as u32, ..Node::default() };
        let mut trie = Self { nodes: vec![root], child_bytes: Vec::new(), values };
        trie.build_children(0, &keys);
        trie
    }

    fn build_children(&mut self, index: usize, keys: &[&[u8]]) {
        let mut node = self.nodes[index];
        let subtree_keys = &keys[node.start as usize..node.end as usize];
        let own_count = subtree_keys.iter().take_while(|key| key.len() == usize::from(node.depth)).count();
        node.own_end = node.start + own_count as u32;
        node.first_child = self.nodes.len() as u32;
        let mut start = node.own_end;
        for run in subtree_keys[own_count..]
            .chunk_by(|a, b| a[usize::from(node.depth)] == b[usize::from(node.depth)])
        {
            let (byte, end) = (run[0][usize::from(node.depth)], start + run.len() as u32);
            self.nodes.push(Node { start, end, byte, depth: node.depth + 1, ..Node::default() });
            start = end;
        }
        let children = node.first_child as usize..self.nodes.len();
        node.child_count = children.len() as u16;
        if children.len() > MAX_SCANNED_CHILDREN {
            node.child_bytes_index = self.child_bytes.len() as u32;
            self.child_bytes.push(self.nodes[children.clone()].iter().map(|child| child.byte).collect());
        }
        self.nodes[index] = node;
        children.for_each(|child| self.build_children(child, keys));
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub fn count_heap_bytes(&self) -> usize {
        size_of_val(&self.nodes[..]) + size_of_val(&self.child_bytes[..]) + size_of_val(&self.values[..])
    }

    pub fn values(&self) -> &[T] {
        &self.values
    }

    /// The values whose keys end at the node.
    #[inline]
    pub fn get_values(&self, node: TrieNode) -> &[T] {
        let node = &self.nodes[node.index()];
        &self.values[node.start as usize..node.own_end as usize]
    }

    /// The values whose keys end at the node or pass through it.
    #[inline]
    pub fn get_subtree_values(&self, node: TrieNode) -> &[T] {
        let node = &self.nodes[node.index()];
        &self.values[node.start as usize..node.end as usize]
    }

    pub fn get_depth(&self, node: TrieNode) -> usize {
        self.nodes[node.index()].depth.into()
    }

    #[inline]
    pub fn is_leaf(&self, node: TrieNode) -> bool {
        self.nodes[node.index()].child_count == 0
    }

    #[inline]
    pub fn list_children(&self, node: TrieNode) -> impl Iterator<Item = (u8, TrieNode)> {
        let Node { first_child, child_count, .. } = self.nodes[node.index()];
        let nodes = self.nodes[first_child as usize..][..child_count.into()].iter();
        nodes.zip(first_child..).map(|(child, index)| (child.byte, TrieNode(index)))
    }

    #[inline]
    pub fn list_children_in(&self, node: TrieNode, bytes: ByteSet) -> impl Iterator<Item = (u8, TrieNode)> {
        let Node { first_child, child_count, child_bytes_index, .. } = self.nodes[node.index()];
        let present = (usize::from(child_count) > MAX_SCANNED_CHILDREN)
            .then(|| &self.child_bytes[child_bytes_index as usize]);
        let (mut remaining_bytes, mut scanned) =
            (present.map_or(bytes, |&present| bytes & present), self.list_children(node));
        std::iter::from_fn(move || match present {
            Some(present) => {
                remaining_bytes.pop_first().map(|byte| (byte, TrieNode(first_child + present.get_rank(byte))))
            }
            None => scanned.find(|&(byte, _)| remaining_bytes.contains(byte)),
        })
    }
}
