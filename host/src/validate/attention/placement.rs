//! Where a test tensor's tokens lie.

use crate::validate::floats::draws;
use crate::{Memory, Tokens};

#[derive(Clone, Copy)]
pub enum Form {
    Padded,
    Packed,
    Paged(usize),
}

/// Where a tensor's tokens lie: `[batch, head, token]`, `[token, head]` or `[page, token, head]`.
#[derive(Clone)]
pub struct Placement {
    form: Form,
    pub heads: usize,
    /// The most tokens in a sequence.
    pub tokens: usize,
    pub dim: usize,
    pub starts: Vec<i32>,
    pub block_table: Vec<i32>,
    /// In elements.
    pub len: usize,
}

impl Placement {
    pub fn new(form: Form, [heads, tokens, dim]: [usize; 3], starts: &[i32]) -> Self {
        let batch = starts.len() - 1;
        let (mut block_table, mut rows) = (Vec::new(), batch * tokens);
        match form {
            Form::Padded => {}
            Form::Packed => rows = starts[batch] as usize,
            Form::Paged(page) => {
                let order = draws(batch * tokens.div_ceil(page), 2);
                block_table.extend(0..order.len() as i32);
                block_table.sort_by_key(|&page| order[page as usize]);
                rows = order.len() * page;
            }
        }
        Self {
            form,
            heads,
            tokens,
            dim,
            starts: starts.to_vec(),
            block_table,
            len: rows * heads * dim,
        }
    }

    pub fn length(&self, batch: usize) -> usize {
        (self.starts[batch + 1] - self.starts[batch]) as usize
    }

    pub fn is_padded(&self) -> bool {
        matches!(self.form, Form::Padded)
    }

    pub fn offset(&self, [batch, head, token]: [usize; 3]) -> usize {
        self.dim
            * match self.form {
                Form::Padded => (batch * self.heads + head) * self.tokens + token,
                Form::Packed => (self.starts[batch] as usize + token) * self.heads + head,
                Form::Paged(page) => {
                    let number =
                        self.block_table[batch * self.tokens.div_ceil(page) + token / page];
                    (number as usize * page + token % page) * self.heads + head
                }
            }
    }

    /// The batch, head and token of every place in a padded batch.
    pub fn places(&self) -> impl Iterator<Item = [usize; 3]> {
        (0..(self.starts.len() - 1) * self.heads * self.tokens).map(|index| self.place(index))
    }

    pub fn place(&self, index: usize) -> [usize; 3] {
        [index / self.tokens / self.heads, index / self.tokens % self.heads, index % self.tokens]
    }

    pub fn tokens<'a>(&self, memory: Memory<'a>) -> Tokens<'a> {
        let token = self.heads * self.dim;
        match self.form {
            Form::Padded => Tokens::padded_strided(
                memory,
                [self.tokens * token, self.tokens * self.dim, self.dim],
            ),
            Form::Packed => Tokens::packed_strided(memory, [self.dim, token]),
            Form::Paged(page) => Tokens::paged(memory, page, [page * token, self.dim, token]),
        }
    }
}
